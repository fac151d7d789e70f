#pragma once

#include "checkpoint/load.h"
#include "checkpoint/model_parts.h"
#include "checkpoint/optimizer_codec.h"
#include "checkpoint/reading/source.h"

namespace shardine::detail {

/// Finds what a source holds for each of a program's items, and which box this rank needs of it.
class Matcher {
 public:
  Matcher(Source& source, const LoadRequest& request, const NamesElsewhere& elsewhere)
      : source_(source), request_(request), elsewhere_(elsewhere), group_(request.group) {}

  /// Throws a `Fault` if the two do not fit. The item and `loaded` must not move until `read`.
  void match(const Item& item, const StoredItem& stored, Loaded& loaded);
  /// Gives each `Loaded` its tensors.
  void read();

 private:
  /// Where a tensor that is read goes.
  struct Destination {
    Loaded* loaded;
    size_t tensor;
    size_t request;
    /// Set for pretrained weights, whose type need not be that of the tensor that they fill.
    std::optional<TensorType> own = {};
  };
  /// Two requests that go into one tensor, and must therefore give it the same values.
  struct Tie {
    size_t first;
    size_t second;
    TensorType own;
  };

  void match_optimizer(const Item& item, const StoredItem& stored, Loaded& loaded);
  void match_model(const Item& item, const StoredItem& stored, Loaded& loaded);
  void match_names(const Item& item, Loaded& loaded) const;
  /// `present` is the item's value or a member of it, and `saved` what was stored for it.
  void match_tensors(const Item& item, const std::string& root, Json present, Json& saved,
                     Loaded& loaded);
  [[nodiscard]] bool is_pretrained() const { return request_.rename != nullptr; }
  [[nodiscard]] bool fits(const Item& item, size_t index, const std::string& key) const;
  /// Replaces a key in the value by the index of a tensor that is to be read.
  void want(Json& key, const Item& item, std::optional<size_t> like, Loaded& loaded);

  Source& source_;
  const LoadRequest& request_;
  const NamesElsewhere& elsewhere_;
  Group group_;
  KeysByIdentity keys_;
  std::vector<Source::Request> requests_;
  std::map<std::pair<std::string, Box>, size_t> request_indices_;
  std::vector<Destination> destinations_;
  std::vector<Tie> ties_;
  std::map<Identity, size_t> request_of_;
};

}  // namespace shardine::detail
