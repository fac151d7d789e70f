#include "sharding/shard_spec.h"

#include "base/text.h"

#include <stdexcept>

namespace shardine::detail {

ShardSpec::ShardSpec(c10::IntArrayRef shape, const RankMesh& mesh, int64_t dim)
    : ShardSpec(shape, mesh, DimSplit{.dim = dim, .parts = mesh.shards()}) {}

ShardSpec::ShardSpec(c10::IntArrayRef shape, const RankMesh& mesh, c10::ArrayRef<DimSplit> splits)
    : shape_(shape), mesh_(shape.empty() ? mesh.with_shards(1) : mesh), splits_(splits) {
  if (shape.empty() || splits.empty()) {
    splits_ = {{.dim = 0, .parts = 1}};
  }
  for (const DimSplit& split : splits_) {
    if (split.dim < 0 || split.dim >= std::max<int64_t>(std::ssize(shape), 1)) {
      throw std::invalid_argument(
          error_text("shard", "a tensor of shape ", shape, " has no dimension ", split.dim, "."));
    }
  }
  for (int64_t other = 0; other < std::ssize(shape); ++other) {
    row_size_ *= other == dim() ? 1 : shape[other];
  }
}

std::string ShardSpec::text() const {
  std::string text;
  for (const DimSplit& split : splits_) {
    text += split.parts > 1 ? c10::str("dim ", split.dim, " in ", split.parts, " parts, ") : "";
  }
  return c10::str(text, mesh_.replicas(), " replicas");
}

Box ShardSpec::box(int rank) const {
  Box box = Box::all_of(shape_);
  int later_parts = mesh_.shards();
  for (size_t index = 0; !shape_.empty() && index < splits_.size(); ++index) {
    const auto [dim, parts] = splits_[index];
    later_parts /= parts;
    const Range part =
        chunk_of(box.sizes[dim], parts, mesh_.shard_index(rank) / later_parts % parts);
    box.offsets[dim] += part.begin;
    box.sizes[dim] = part.size;
  }
  return box;
}

std::vector<ShardSpec::Twins> ShardSpec::twins_in(const at::Tensor& packed,
                                                  const at::Tensor& full) const {
  std::vector<Twins> twins;
  const int64_t each = rows(mesh_.ranks()[0]).size;
  const auto add = [&](int64_t first_row, int64_t shards, int64_t rows) {
    if (shards * rows * row_size_ > 0) {
      const at::Tensor part = full.narrow(dim(), first_row, shards * rows)
                                  .unflatten(dim(), {shards, rows})
                                  .movedim(dim(), 0);
      twins.push_back(
          {packed.narrow(0, first_row * row_size_, part.numel()).view(part.sizes()), part});
    }
  };
  if (each > 0) {
    add(0, row_count() / each, each);
    add(row_count() - (row_count() % each), 1, row_count() % each);
  }
  return twins;
}

}  // namespace shardine::detail
