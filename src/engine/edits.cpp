#include "engine/edits.h"

#include "device/memory.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace shardine::detail {

// Fletcher's two running sums, the second of which sees values move, in lanes that vectorize. The
// words are mixed first, so that changes to sign bits alone cannot cancel.
uint64_t digest_of(const at::Tensor& bytes) {
  constexpr size_t kLanes = 8;
  std::array<uint64_t, kLanes> sums{};
  std::array<uint64_t, kLanes> sums_of_sums{};
  std::string_view rest(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  for (; rest.size() >= sizeof(sums); rest.remove_prefix(sizeof(sums))) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, rest.data() + (lane * sizeof(word)), sizeof(word));
      sums[lane] += word ^ (word >> 47U);
      sums_of_sums[lane] += sums[lane];
    }
  }
  const auto view = [](const auto& words) {
    return std::string_view(reinterpret_cast<const char*>(words.data()), sizeof(words));
  };
  return hash_of(rest, hash_of(view(sums), hash_of(view(sums_of_sums))));
}

void refuse_different_edits(Communicator& communicator, const Site& site,
                            const std::vector<std::string>& lines) {
  if (const Difference difference = first_difference(lines); difference.rank != 0) {
    const std::string& line = difference.first.empty() ? difference.theirs : difference.first;
    communicator.refuse(
        error_text(site.operation, "the weight ", line.substr(line.find(' ') + 1),
                   " was edited in ", site.topic, ", and rank 0 and rank ", difference.rank,
                   " left different values in it. Make the same edit on every ",
                   "rank, edit the shard between steps, or leave this weight unsharded."));
  }
}

std::string edit_line(const Parameter& parameter) {
  return c10::str(digest_of(parameter.memory), " ", parameter.title(), "\n");
}

void settle_edits(Communicator& communicator, const Site& site, Parameters edited) {
  std::ranges::sort(edited, {}, &Parameter::id);
  std::string lines;
  for (const auto& parameter : edited) {
    lines += edit_line(*parameter);
  }
  refuse_different_edits(communicator, site, communicator.meet(site, lines));
  const PlainTensorScope plain;
  for (const auto& parameter : edited) {
    const Range own = parameter->bytes(communicator.rank());
    parameter->rows().copy_(parameter->memory.narrow(0, own.begin, own.size));
    parameter->is_edited = false;
    parameter->gathered_digest.reset();
  }
  communicator.meet(site);  // every owner has written before any rank reads
}

}  // namespace shardine::detail
