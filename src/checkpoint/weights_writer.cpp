#include "checkpoint/weights_writer.h"

#include "checkpoint/commit.h"

#include <algorithm>

namespace shardine::detail {
namespace {

std::string five_digits(size_t number) {
  const std::string digits = std::to_string(number);
  return std::string(5 - std::min<size_t>(digits.size(), 5), '0') + digits;
}

bool is_weights_name(const std::string& name, const std::string& stem) {
  std::string pattern = name.substr(std::min(stem.size(), name.size()));
  std::ranges::replace_if(pattern, [](char c) { return c >= '0' && c <= '9'; }, '0');
  return name.starts_with(stem) &&
         (pattern == ".safetensors" || pattern == ".safetensors.index.json" ||
          pattern == "-00000-of-00000.safetensors");
}

}  // namespace

WeightsWriter::WeightsWriter(const Path& folder, std::vector<NamedType> tensors,
                             WeightsLayout layout)
    : folder_(resolved(folder)), tensors_(std::move(tensors)), layout_(std::move(layout)) {
  require("export", layout_.max_file_bytes > 0, "max_file_bytes must be positive",
          static_cast<double>(layout_.max_file_bytes));
  if (is_checkpoint(folder_)) {
    throw Fault(folder_.string(), " is a checkpoint. Export to another folder");
  }
  size_t begin = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    bytes += tensors_[i].type.bytes();
    if (bytes > layout_.max_file_bytes && i > begin) {
      add_output(std::exchange(begin, i), i);
      bytes = tensors_[i].type.bytes();
    }
  }
  add_output(begin, tensors_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::string number =
        c10::str("-", five_digits(i + 1), "-of-", five_digits(outputs_.size()));
    outputs_[i].name = layout_.stem + (outputs_.size() > 1 ? number : "") + ".safetensors";
  }
  make_folders(folder_);
}

WeightsWriter::~WeightsWriter() {
  for (const auto& [path, name] : hidden_) {
    ::unlink(path.c_str());
  }
}

void WeightsWriter::add_output(size_t begin, size_t end) {
  FileLayout layout =
      lay_out_file(std::span(tensors_).subspan(begin, end - begin), {{"format", "pt"}});
  for (const int64_t offset : layout.offsets) {
    places_.emplace_back(outputs_.size(), offset);
  }
  outputs_.push_back({"", std::move(layout.header)});
}

Path WeightsWriter::new_hidden_path(const std::string& name) {
  return hidden_.emplace_back(hidden_name_for(folder_ / name), name).first;
}

void WeightsWriter::move_to(size_t output) {
  while (hidden_.size() <= output) {
    if (file_) {
      file_->sync();
    }
    const Output& next = outputs_[hidden_.size()];
    file_.emplace(File::create(new_hidden_path(next.name))).write(0, next.header);
  }
}

void WeightsWriter::write(size_t tensor, int64_t first_row, std::string_view bytes) {
  move_to(places_[tensor].first);
  // NOLINTNEXTLINE(*-optional-access)
  file_->write(places_[tensor].second + (first_row * tensors_[tensor].type.row_bytes()), bytes);
}

Json WeightsWriter::index() const {
  Json weight_map = Json::object();
  int64_t bytes = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    weight_map[tensors_[i].name] = outputs_[places_[i].first].name;
    bytes += tensors_[i].type.bytes();
  }
  return {{"metadata", {{"total_size", bytes}}}, {"weight_map", std::move(weight_map)}};
}

void WeightsWriter::finish(const std::map<std::string, std::string>& attachments) {
  move_to(outputs_.size() - 1);
  file_->sync();  // NOLINT(*-optional-access)
  for (const auto& [name, text] : attachments) {
    write_text(new_hidden_path(name), text);
  }
  const std::string index_name = layout_.stem + ".safetensors.index.json";
  if (outputs_.size() > 1) {
    write_text(new_hidden_path(index_name), index().dump(2) + "\n");
    // The old index goes first and the new one comes last, so that none names files of both.
    remove_file(folder_ / index_name);
  }
  for (const auto& [path, name] : hidden_) {
    rename_path(path, folder_ / name);
  }
  for (const std::string& name : names_in(folder_)) {
    const bool is_new =
        std::ranges::count(hidden_, name, &decltype(hidden_)::value_type::second) > 0;
    if (!is_new && is_weights_name(target_of_hidden(name).value_or(name), layout_.stem)) {
      remove_file(folder_ / name);
    }
  }
  sync_folder(folder_);
}

}  // namespace shardine::detail
