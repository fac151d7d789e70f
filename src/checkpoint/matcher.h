#pragma once

#include "checkpoint/load.h"
#include "checkpoint/optimizer_form.h"
#include "checkpoint/source.h"

namespace shardine::detail {

/// Finds what a source holds for each of a program's items, and which rows this rank needs of it.
class Matcher {
 public:
  Matcher(Source& source, Group group, bool strict)
      : source_(source), group_(std::move(group)), is_strict_(strict) {}

  /// Throws a `Fault` if the two do not fit. The item and `loaded` must stay in place until `read`.
  void match(const Item& item, const StoredItem& stored, Loaded& loaded);
  /// Gives each `Loaded` its tensors.
  void read();

 private:
  /// Where a tensor that is read goes.
  struct Place {
    Loaded* loaded;
    size_t tensor;
    size_t request;
  };

  void match_optimizer(const Item& item, Loaded& loaded);
  void match_tensors(const Item& item, Loaded& loaded);
  void match_names(const Item& item, Loaded& loaded) const;
  [[nodiscard]] bool fits(const Item& item, size_t index, const std::string& key) const;
  /// Replaces a key in the value by the index of a tensor that is to be read.
  void want(Json& key, const Item& item, std::optional<size_t> like, Loaded& loaded);

  Source& source_;
  Group group_;
  bool is_strict_;
  KeysByIdentity keys_;
  std::vector<Source::Request> requests_;
  std::map<std::tuple<std::string, int64_t, int64_t>, size_t> request_indices_;
  std::vector<Place> places_;
  /// Two requests that go into one tensor, which must therefore read the same.
  std::vector<std::pair<size_t, size_t>> ties_;
  std::map<Identity, size_t> request_of_;
};

}  // namespace shardine::detail
