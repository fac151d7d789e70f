#include "checkpoint/reading/source.h"

#include "checkpoint/format/crc.h"
#include "checkpoint/item.h"
#include "checkpoint/reading/requests.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "device/threads.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace shardine::detail {
namespace {

/// Read and then summed while it is in the cache.
constexpr int64_t kChunkBytes = int64_t{256} << 10;

}  // namespace

std::string read_header(const Store::Reader& file) {
  const std::string start = file.read(0, std::min(file.size(), kLengthBytes));
  return file.read(0, about(file.path(), [&] { return header_end(start, file.size()); }));
}

Source::Source(Store& store, Path path, std::vector<Path> folders, Manifest manifest)
    : store_(&store),
      path_(std::move(path)),
      folders_(std::move(folders)),
      manifest_(std::move(manifest)),
      contents_(manifest_.files.size()),
      is_checked_(manifest_.files.size()) {
  for (const Tensor& tensor : manifest_.tensors) {
    for (const Piece& piece : tensor.second.pieces) {
      contents_[piece.file].emplace_back(&tensor, &piece);
    }
  }
}

Source::Source(Path path, Manifest manifest, ReadBoxes read_boxes)
    : Source(local_store(), std::move(path), {}, std::move(manifest)) {
  read_boxes_ = std::move(read_boxes);
}

const TensorType& Source::type_of(const std::string& key) const {
  return manifest_.tensors.at(key).type;
}

std::shared_ptr<const Store::Reader> Source::open(size_t file) const {
  if (file < held_.size()) {
    return held_[file];
  }
  const StoredFile& stored = manifest_.files[file];
  std::shared_ptr<const Store::Reader> opened;
  for (const Path& folder : folders_) {
    const Path path = folder / stored.name;
    opened = &folder == &folders_.back() ? store_->open_existing(path) : store_->open(path);
    if (opened) {
      break;
    }
  }
  if (opened->size() != stored.size) {
    throw Fault(opened->path().string(), " has ", opened->size(), " bytes and should have ",
                stored.size, ", so it is cut short or damaged");
  }
  return opened;
}

bool Source::hold_files() {
  constexpr size_t kMostHeld = 128;
  while (manifest_.files.size() <= kMostHeld && held_.size() < manifest_.files.size()) {
    held_.push_back(open(held_.size()));
  }
  return held_.size() == manifest_.files.size();
}

void Source::check_file(size_t file) {
  if (is_checked_[file]) {
    return;
  }
  const auto opened = open(file);
  const std::string header = read_header(*opened);
  about(opened->path(), [&] {
    if (crc_text(crc32c(header)) != manifest_.files[file].header_checksum) {
      throw Fault("the checksum of its header does not match the manifest. The file is damaged, ",
                  "or belongs to another checkpoint");
    }
    const FileEntries entries = parse_header(header, opened->size());
    for (const auto& [tensor, piece] : contents_[file]) {
      const TensorType expected = tensor->second.type.with_shape(piece->box.sizes).in_file();
      const auto found = entries.find(tensor->first);
      if (found == entries.end() || found->second.type != expected) {
        throw Fault("it does not hold ", in_quotes(tensor->first), " as ", expected.text());
      }
      offsets_[piece] = found->second.offset;
    }
  });
  is_checked_[file] = true;
}

void Source::check_files(size_t first, size_t step) {
  for (size_t file = first; file < manifest_.files.size(); file += step) {
    check_file(file);
  }
}

void Source::read_segment(const Store::Reader& file, const Segment& segment) const {
  const auto& [tensor, piece, wanted, target] = segment;
  const int64_t base = offsets_.at(piece);
  if (piece->checksums.empty()) {
    file.read(base + wanted.begin, std::span(target, wanted.size));
    return;
  }
  uint32_t crc = 0;
  const auto read_and_sum = [&](int64_t begin, int64_t end, char* into) {
    std::string scratch(into == nullptr ? std::min(kChunkBytes, end - begin) : 0, '\0');
    for (int64_t at = begin; at < end; at += kChunkBytes) {
      const std::span chunk(into != nullptr ? into + (at - begin) : scratch.data(),
                            std::min(kChunkBytes, end - at));
      file.read(base + at, chunk);
      crc = crc32c({chunk.data(), chunk.size()}, crc);
    }
  };
  const int64_t block = wanted.begin / kBlockBytes;
  const int64_t piece_bytes = tensor->second.type.with_shape(piece->box.sizes).bytes();
  read_and_sum(block * kBlockBytes, wanted.begin, nullptr);
  read_and_sum(wanted.begin, wanted.begin + wanted.size, target);
  read_and_sum(wanted.begin + wanted.size, std::min((block + 1) * kBlockBytes, piece_bytes),
               nullptr);
  if (piece->checksums.compare(block * kCrcDigits, kCrcDigits, crc_text(crc)) != 0) {
    throw Fault(file.path().string(), ": the checksum of ", in_quotes(tensor->first),
                " does not match the manifest. The file is damaged; restore it, or load an ",
                "earlier checkpoint");
  }
}

void Source::add_segments(SegmentsByFile& segments, const Tensor& tensor, const Piece& piece,
                          Range rows, void* target) {
  const int64_t row_bytes = tensor.second.type.with_shape(piece.box.sizes).row_bytes();
  const int64_t first = (rows.begin - piece.box.rows().begin) * row_bytes;
  const int64_t end = first + (rows.size * row_bytes);
  for (int64_t at = first; at < end;) {
    const int64_t size = std::min(end - at, kBlockBytes - (at % kBlockBytes));
    segments[piece.file].push_back(
        {&tensor, &piece, {at, size}, static_cast<char*>(target) + (at - first)});
    at += size;
  }
}

void Source::read_overlap(const Tensor& tensor, const Piece& piece, const Box& box,
                          const at::Tensor& target) const {
  constexpr int64_t kBytesAtOnce = 16 * kBlockBytes;
  const TensorType type = tensor.second.type.with_shape(piece.box.sizes);
  const int64_t step = std::max<int64_t>(kBytesAtOnce / type.row_bytes(), 1);
  const Range rows = piece.box.overlap(box).rows();
  for (int64_t done = 0; done < rows.size; done += step) {
    const Box some = piece.box.with_rows({rows.begin + done, std::min(step, rows.size - done)});
    const at::Tensor values = at::empty(some.sizes, type.dtype);
    SegmentsByFile segments;
    add_segments(segments, tensor, piece, some.rows(), values.mutable_data_ptr());
    read_segments(std::move(segments));
    const Box both = some.overlap(box);
    both.within(box).of(target).copy_(both.within(some).of(values));
  }
}

std::vector<at::Tensor> Source::read(const std::vector<Request>& requests, bool shows_progress) {
  if (read_boxes_) {
    return read_boxes_(requests);
  }
  const auto each_overlap = [&](const Request& request, const auto& visit) {
    const Tensor& tensor = *manifest_.tensors.find(request.key);
    for (const Piece& piece : tensor.second.pieces) {
      if (const Box both = piece.box.overlap(request.box); both.numel() > 0) {
        visit(tensor, piece, both.rows());
      }
    }
  };
  for (const Request& request : requests) {
    each_overlap(request, [&](auto&, const Piece& piece, Range) { check_file(piece.file); });
  }

  const PlainTensorScope plain;
  std::vector<at::Tensor> results;
  SegmentsByFile segments;
  int64_t bytes = 0;
  for (const Request& request : requests) {
    const TensorType type = type_of(request.key).with_shape(request.box.sizes);
    const at::Tensor& result = results.emplace_back(at::empty(type.shape, type.dtype));
    prefer_huge_pages(result.mutable_data_ptr(), type.bytes());
    each_overlap(request, [&](const Tensor& tensor, const Piece& piece, Range rows) {
      if (piece.box.with_rows(rows) != request.box.with_rows(rows)) {
        read_overlap(tensor, piece, request.box, result);
        return;
      }
      const int64_t offset = (rows.begin - request.box.rows().begin) * type.row_bytes();
      bytes += rows.size * type.row_bytes();
      add_segments(segments, tensor, piece, rows,
                   static_cast<char*>(result.mutable_data_ptr()) + offset);
    });
  }
  ByteProgress progress("load", bytes, shows_progress);
  read_segments(std::move(segments), &progress);
  return results;
}

Range Source::extent_of(const Segment& segment) const {
  const int64_t base = offsets_.at(segment.piece);
  if (segment.piece->checksums.empty()) {
    return {base + segment.bytes.begin, segment.bytes.size};
  }
  const int64_t begin = segment.bytes.begin / kBlockBytes * kBlockBytes;
  const int64_t all = segment.tensor->second.type.with_shape(segment.piece->box.sizes).bytes();
  return {base + begin, std::min(kBlockBytes, all - begin)};
}

void Source::read_remotely(const Store::Reader& file, std::span<const Segment> segments,
                           ByteProgress* progress) const {
  std::vector<Range> extents(segments.size());
  std::ranges::transform(segments, extents.begin(), [&](auto& each) { return extent_of(each); });
  read_in_requests(file, extents, [&](const Store::Reader& excerpt, size_t index) {
    read_segment(excerpt, segments[index]);
    if (progress != nullptr) {
      progress->advance(segments[index].bytes.size);
    }
  });
}

void Source::read_segments(SegmentsByFile by_file, ByteProgress* progress) const {
  for (auto& in_file : by_file) {
    const auto file = open(in_file.first);
    std::vector<Segment>& segments = in_file.second;
    std::ranges::sort(segments, {}, [&](const Segment& segment) {
      return offsets_.at(segment.piece) + segment.bytes.begin;
    });
    if (store_->is_remote()) {
      read_remotely(*file, segments, progress);
      continue;
    }
    const int tasks = segments.size() > 1 ? threads_for(file->size()) : 1;
    run_on_threads(tasks, [&](int task) {
      for (size_t i = task; i < segments.size(); i += tasks) {
        read_segment(*file, segments[i]);
        if (progress != nullptr) {
          progress->advance(segments[i].bytes.size);
        }
      }
    });
  }
}

void Source::verify_file(size_t file, const std::function<void(int64_t)>& advance) {
  check_file(file);
  const auto opened = open(file);
  for (const auto& [tensor, piece] : contents_[file]) {
    const int64_t bytes = tensor->second.type.with_shape(piece->box.sizes).bytes();
    for (int64_t at = 0; at < bytes && !piece->checksums.empty(); at += kBlockBytes) {
      const Segment block{tensor, piece, {at, 0}, nullptr};
      store_->is_remote() ? read_remotely(*opened, {&block, 1}, nullptr)
                          : read_segment(*opened, block);
      advance(std::min(kBlockBytes, bytes - at));
    }
  }
}

}  // namespace shardine::detail
