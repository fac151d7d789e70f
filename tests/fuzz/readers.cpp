// A libFuzzer target for everything that parses a file's bytes. `make fuzz` runs it.

#include "checkpoint/format/crc.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/pickle.h"
#include "checkpoint/format/safetensors.h"
#include "device/memory.h"
#include "frontend/exported/graph_reader.h"
#include "frontend/exported/program.h"

#include <cstdlib>

namespace {

using namespace shardine::detail;  // NOLINT(*-using-namespace)

void expect(bool holds) {
  if (!holds) {
    std::abort();
  }
}

void read_safetensors(std::string_view file) {
  const int64_t end = header_end(file.substr(0, kLengthBytes), std::ssize(file));
  for (const auto& [name, entry] : parse_header(file.substr(0, end), std::ssize(file))) {
    expect(entry.offset >= end && entry.offset + entry.type.bytes() <= std::ssize(file));
  }
}

void read_index(std::string_view text) {
  for (const std::string& name : parse_index(text)) {
    expect(!name.starts_with('/') && !name.starts_with("../"));
  }
}

/// With its checksum mended, which no mutation would get past.
void read_manifest(std::string_view text) {
  constexpr size_t kChecksumAt = std::string_view(R"({"checksum":")").size();
  std::string mended = without_spaces(text);
  if (mended.size() >= kChecksumAt + kCrcDigits) {
    mended.replace(kChecksumAt, kCrcDigits,
                   crc_text(crc32c(mended.substr(kChecksumAt + kCrcDigits))));
  }
  const Manifest manifest = Manifest::parse(mended);
  for (const auto& [key, tensor] : manifest.tensors) {
    int64_t bytes = 0;
    for (const Piece& piece : tensor.pieces) {
      expect(piece.file < manifest.files.size());
      bytes += tensor.type.with_shape(piece.box.sizes).bytes();
    }
    expect(bytes == tensor.type.bytes());
  }
  const std::string again = manifest.text();
  try {
    expect(Manifest::parse(again).text() == again);
  } catch (const Fault&) {
    expect(false);
  }
}

void read_pickle(std::string_view pickle) {
  for (const auto& [key, tensor] : parse_state_dict(pickle)) {
    expect(tensor.view.checked_bytes() >= 0);
  }
}

void read_guard(std::string_view text) {
  static_cast<void>(Expression(std::string(text)).evaluate([](size_t index) {
    return Number(7 * static_cast<int64_t>(index));
  }));
}

void read_archive(std::string_view file) {
  std::string bytes(file);
  const Archive archive(storage_on(borrowed_memory(bytes.data(), nullptr), bytes.size()));
  if (archive.has("data.pkl")) {
    for (const auto& [key, stored] : parse_state_dict(archive.record("data.pkl"))) {
      expect(archive.tensor(stored.record, stored.view).sizes() == stored.view.sizes);
    }
    return;
  }
  Graph graph = read_graph(archive);
  torch::nn::Module root;
  const ModuleTree tree = build_modules(graph, root);
  const ExportedProgram program(std::move(graph), tree);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto read :
       {read_safetensors, read_index, read_manifest, read_pickle, read_guard, read_archive}) {
    try {
      read({reinterpret_cast<const char*>(data), size});
    } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): any other exception is a finding
    }
  }
  return 0;
}
