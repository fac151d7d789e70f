#include "checkpoint/format/archive.h"

#include "base/text.h"
#include "checkpoint/format/tensor_type.h"
#include "device/memory.h"

#include <caffe2/serialize/inline_container.h>

namespace shardine::detail {
namespace {

class BytesAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit BytesAdapter(std::string_view bytes) : bytes_(bytes) {}
  [[nodiscard]] size_t size() const override { return bytes_.size(); }
  size_t read(uint64_t position, void* into, size_t count, const char* /*what*/) const override {
    return position > bytes_.size() ? 0 : bytes_.copy(static_cast<char*>(into), count, position);
  }

 private:
  std::string_view bytes_;
};

auto with_torchs_reader(const auto& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    throw Fault("it is cut short, damaged, or no archive of torch's (",
                summary_of(error).substr(0, 200), ")");
  }
}

}  // namespace

int64_t StoredView::checked_bytes() const {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  int64_t last = offset;
  int64_t bytes = width;
  bool is_bad = sizes.size() != strides.size() || sizes.size() > kMostDimensions || offset < 0;
  for (size_t i = 0; i < sizes.size() && !is_bad; ++i) {
    int64_t span = 0;
    is_bad = sizes[i] < 0 || strides[i] < 0 ||
             __builtin_mul_overflow(bytes, std::max<int64_t>(sizes[i], 1), &bytes) ||
             __builtin_mul_overflow(std::max<int64_t>(sizes[i], 1) - 1, strides[i], &span) ||
             __builtin_add_overflow(last, span, &last);
  }
  if (is_bad || last >= std::numeric_limits<int64_t>::max() / width) {
    throw Fault("a tensor's shape, strides or offset cannot be");
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : (last + 1) * width;
}

Archive::Archive(c10::Storage file)
    : file_(std::move(file)), bytes_(static_cast<const char*>(file_.data()), file_.nbytes()) {
  if (!bytes_.starts_with(kMagic)) {
    throw Fault(bytes_.starts_with("version ") ? "it is a Git LFS pointer, and not the file itself"
                                               : "it is not a zip archive, as torch writes them");
  }
  reader_ = with_torchs_reader([&] {
    return std::make_shared<caffe2::serialize::PyTorchStreamReader>(
        std::make_shared<BytesAdapter>(bytes_));
  });
  if (has("byteorder") && record("byteorder") != "little") {
    throw Fault("it was written on a big-endian machine");
  }
}

bool Archive::has(const std::string& name) const {
  return with_torchs_reader([&] { return reader_->hasRecord(name); });
}

std::string_view Archive::record(const std::string& name) const {
  if (!has(name)) {
    throw Fault("it has no record ", in_quotes(name));
  }
  const auto [header, begin, size] = with_torchs_reader([&] {
    return std::tuple(reader_->getRecordHeaderOffset(name), reader_->getRecordOffset(name),
                      reader_->getRecordSize(name));
  });
  constexpr size_t kMethodAt = 8;  // in a zip record's header; 0 is no compression
  if (header < begin && begin <= bytes_.size() && bytes_[header + kMethodAt] != 0) {
    throw Fault("its record ", in_quotes(name), " is compressed. Use the file as torch wrote it");
  }
  if (begin > bytes_.size() || size > bytes_.size() - begin) {
    throw Fault("its record ", in_quotes(name), " ends past the end of the file");
  }
  return bytes_.substr(begin, size);
}

at::Tensor Archive::tensor(const std::string& name, const StoredView& view) const {
  const std::string_view bytes = record(name);
  if (view.checked_bytes() > std::ssize(bytes)) {
    throw Fault("a tensor ends past the end of its record ", in_quotes(name));
  }
  const PlainTensorScope plain;
  char* start = static_cast<char*>(file_.mutable_data()) + (bytes.data() - bytes_.data());
  c10::Storage storage =
      storage_on(borrowed_memory(start, std::make_shared<c10::Storage>(file_)), bytes.size());
  if (reinterpret_cast<uintptr_t>(start) % c10::elementSize(view.dtype) != 0) {
    storage = tensor_on(storage, {std::ssize(bytes)}, {1}, at::kByte).clone().storage();
  }
  return tensor_on(storage, view.sizes, view.strides, view.dtype, view.offset);
}

}  // namespace shardine::detail
