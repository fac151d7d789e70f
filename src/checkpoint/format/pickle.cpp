#include "checkpoint/format/pickle.h"

#include "checkpoint/format/safetensors.h"

#include <algorithm>
#include <span>
#include <unordered_map>

namespace shardine::detail {
namespace {

/// Objects refer to each other by index, so that no nest or cycle needs recursion.
using ObjectId = uint32_t;

struct Pickled {
  enum class Kind : uint8_t { kOther, kInteger, kText, kTuple, kDict, kGlobal, kStorage, kTensor };

  Kind kind = Kind::kOther;
  int64_t number = 0;
  std::string_view text = {};
  /// A tuple's members, a dict's keys and values in turn, a global's module and name, or the
  /// arguments that make a storage or a tensor.
  std::vector<ObjectId> items = {};
};

/// For "FloatStorage", or "float32".
std::optional<c10::ScalarType> dtype_of_global(std::string_view name) {
  for (int index = 0; index < static_cast<int>(c10::ScalarType::Undefined); ++index) {
    const auto dtype = static_cast<c10::ScalarType>(index);
    if (file_name_of(dtype) && (name == c10::str(c10::toString(dtype), "Storage") ||
                                name == c10::getDtypeNames(dtype).first)) {
      return dtype;
    }
  }
  return std::nullopt;
}

/// The instructions are those of Python's pickletools, under their names there.
class PickleReader {
  using enum Pickled::Kind;

 public:
  explicit PickleReader(std::string_view bytes) : rest_(bytes) {
    for (char code = take(1)[0]; code != '.'; code = take(1)[0]) {  // STOP
      if (!read_value(code) && !read_container(code) && !read_memo(code) && !read_call(code)) {
        throw Fault("its pickle has the instruction ", static_cast<int>(static_cast<uint8_t>(code)),
                    ", which no state dict needs");
      }
    }
  }

  std::map<std::string, PickledTensor> state_dict() {
    const Pickled& top = at(pop(), kDict);
    std::map<std::string, PickledTensor> tensors;
    std::vector<std::pair<std::string_view, const Pickled*>> inner;
    add_tensors(top, "", tensors);
    for (size_t i = 0; i < top.items.size(); i += 2) {
      if (const Pickled& value = objects_[top.items[i + 1]]; is_state_dict(value)) {
        inner.emplace_back(objects_[top.items[i]].text, &value);
      }
    }
    if (inner.size() == 1) {
      tensors.clear();
    }
    for (const auto& [key, dict] : inner) {
      add_tensors(*dict, inner.size() == 1 ? "" : c10::str(key, "."), tensors);
    }
    if (tensors.empty()) {
      throw Fault("it holds no state dict");
    }
    return tensors;
  }

 private:
  [[noreturn]] static void refuse_damage() {
    throw Fault("it holds no state dict, or its pickle is damaged");
  }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) {
      refuse_damage();
    }
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  uint64_t take_number(size_t bytes) {
    uint64_t number = 0;
    take(bytes).copy(reinterpret_cast<char*>(&number), sizeof(number));
    return number;
  }
  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

  void push(Pickled object) {
    if (objects_.size() == kMostPickledObjects) {
      throw Fault("its pickle has more objects than the limit of ", kMostPickledObjects);
    }
    stack_.push_back(objects_.size());
    objects_.push_back(std::move(object));
  }
  void push_integer(uint64_t number) { push({kInteger, static_cast<int64_t>(number)}); }
  void push_text(std::string_view text) { push({kText, 0, text}); }
  std::vector<ObjectId> pop(size_t count) {
    if (count > stack_.size()) {
      refuse_damage();
    }
    std::vector<ObjectId> last(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return last;
  }
  ObjectId pop() { return pop(1)[0]; }
  ObjectId top() { return stack_.emplace_back(pop()); }
  std::vector<ObjectId> pop_to_mark() {
    if (marks_.empty()) {
      refuse_damage();
    }
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }
  /// An object that must be of this kind, and have this many items.
  Pickled& at(ObjectId id, Pickled::Kind kind, size_t items = 0) {
    if (objects_[id].kind != kind || objects_[id].items.size() < items) {
      refuse_damage();
    }
    return objects_[id];
  }

  bool read_value(char code) {
    // clang-format off
    switch (code) {
      case '\x80': take(1); break;                                      // PROTO
      case '\x95': take(8); break;                                      // FRAME
      case 'N': case '\x88': case '\x89': push({}); break;              // NONE, NEWTRUE, NEWFALSE
      case 'G': take(8); push({}); break;                               // BINFLOAT
      case 'K': push_integer(take_number(1)); break;                    // BININT1
      case 'M': push_integer(take_number(2)); break;                    // BININT2
      case 'J': push_integer(static_cast<int32_t>(take_number(4))); break;  // BININT
      case '\x8a': push_integer(take_number(take_number(1))); break;    // LONG1
      case 'X': case 'B': push_text(take(take_number(4))); break;       // BINUNICODE, BINBYTES
      case '\x8c': case 'C': push_text(take(take_number(1))); break;    // their short forms
      default: return false;
    }
    // clang-format on
    return true;
  }

  bool read_container(char code) {
    // clang-format off
    switch (code) {
      case '(': marks_.push_back(stack_.size()); break;                 // MARK
      case ')': push({kTuple}); break;                                  // EMPTY_TUPLE
      case 't': push({kTuple, 0, {}, pop_to_mark()}); break;            // TUPLE
      case '\x85': case '\x86': case '\x87':                            // TUPLE1 to TUPLE3
        push({kTuple, 0, {}, pop(code - '\x84')}); break;
      case ']': push({}); break;                                        // EMPTY_LIST
      case 'a': case 'b': pop(); break;                                 // APPEND, BUILD
      case 'e': pop_to_mark(); break;                                   // APPENDS
      case '}': push({kDict}); break;                                   // EMPTY_DICT
      case 's': set_items(pop(2)); break;                               // SETITEM
      case 'u': set_items(pop_to_mark()); break;                        // SETITEMS
      default: return false;
    }
    // clang-format on
    return true;
  }

  bool read_memo(char code) {
    if (code == 'q' || code == 'r' || code == '\x94') {  // BINPUT, LONG_BINPUT, MEMOIZE
      const uint64_t key = code == '\x94' ? memo_.size() : take_number(code == 'q' ? 1 : 4);
      memo_[key] = top();
    } else if (code == 'h' || code == 'j') {  // BINGET, LONG_BINGET
      const auto found = memo_.find(take_number(code == 'h' ? 1 : 4));
      stack_.push_back(found != memo_.end() ? found->second : (refuse_damage(), 0));
    } else {
      return false;
    }
    return true;
  }

  bool read_call(char code) {
    if (code == 'c') {  // GLOBAL
      push_text(take_line());
      push_text(take_line());
    }
    if (code == 'c' || code == '\x93') {  // STACK_GLOBAL
      push({kGlobal, 0, {}, pop(2)});
      check_global(top());
    } else if (code == 'Q') {  // BINPERSID: ("storage", its class, its key, ...)
      const std::vector<ObjectId>& items = at(pop(), kTuple, 3).items;
      push({kStorage, 0, {}, {items[1], items[2]}});
    } else if (code == 'R') {  // REDUCE
      const std::vector<ObjectId> call = pop(2);
      reduce(name_of(call[0]), call[1]);
    } else {
      return false;
    }
    return true;
  }

  void set_items(const std::vector<ObjectId>& items) {
    std::vector<ObjectId>& dict = at(top(), kDict).items;
    dict.insert(dict.end(), items.begin(), items.end() - (std::ssize(items) % 2));
  }

  std::string name_of(ObjectId global) {
    const std::vector<ObjectId>& parts = at(global, kGlobal).items;
    return c10::str(at(parts[0], kText).text.substr(0, 200), ".",
                    at(parts[1], kText).text.substr(0, 200));
  }

  std::optional<c10::ScalarType> dtype_of(ObjectId global) {
    const std::string name = name_of(global);
    return name.starts_with("torch.") ? dtype_of_global(name.substr(6)) : std::nullopt;
  }

  void check_global(ObjectId global) {
    static const std::set<std::string> kKnown{"collections.OrderedDict",
                                              "torch._utils._rebuild_tensor_v2",
                                              "torch._utils._rebuild_tensor_v3",
                                              "torch._utils._rebuild_parameter",
                                              "torch.storage.UntypedStorage",
                                              "torch.Size",
                                              "torch.device"};
    const std::string name = name_of(global);
    if (name.starts_with("__torch__.")) {
      throw Fault("it is a module of TorchScript or of LibTorch's torch::save. Use torch::load");
    }
    if (!kKnown.contains(name) && !dtype_of(global)) {
      throw Fault("its pickle needs ", in_quotes(name), ", and only plain tensors are read, so ",
                  "that nothing in a file runs as code. Save the state dict alone");
    }
  }

  void reduce(const std::string& function, ObjectId arguments) {
    if (function.ends_with("_rebuild_parameter")) {
      stack_.push_back(at(arguments, kTuple, 1).items[0]);
    } else if (function.ends_with("_v2") || function.ends_with("_v3")) {
      push({kTensor, function.back() - '0', {}, {arguments}});
    } else {
      push({function.ends_with("OrderedDict") ? kDict : kOther});
    }
  }

  std::vector<int64_t> integers_in(ObjectId tuple) {
    const std::span<const ObjectId> items = at(tuple, kTuple).items;
    std::vector<int64_t> numbers;
    for (const ObjectId item : items.first(std::min(items.size(), kMostDimensions + 1))) {
      numbers.push_back(at(item, kInteger).number);
    }
    return numbers;
  }

  /// Its arguments: storage, offset, sizes, strides, requires_grad, hooks, a dtype in version 3,
  /// and flags if it is a conjugated or negated view.
  PickledTensor tensor_of(const Pickled& tensor) {
    const size_t count = tensor.number == 3 ? 7 : 6;
    const std::vector<ObjectId>& items = at(tensor.items[0], kTuple, count).items;
    const std::vector<ObjectId>& storage = at(items[0], kStorage).items;
    const auto dtype = dtype_of(tensor.number == 3 ? items[6] : storage[0]);
    if (!dtype || (items.size() > count && !objects_[items[count]].items.empty())) {
      throw Fault("a tensor has no dtype, or is a conjugated or negated view. Save a clone");
    }
    return {c10::str("data/", at(storage[1], kText).text.substr(0, 200)),
            {*dtype, integers_in(items[2]), integers_in(items[3]), at(items[1], kInteger).number}};
  }

  [[nodiscard]] bool is_named_tensor(const Pickled& dict, size_t index) const {
    return objects_[dict.items[index]].kind == kText &&
           objects_[dict.items[index + 1]].kind == kTensor;
  }

  [[nodiscard]] bool is_state_dict(const Pickled& object) const {
    return object.kind == kDict && !object.items.empty() && is_named_tensor(object, 0);
  }

  void add_tensors(const Pickled& dict, const std::string& prefix,
                   std::map<std::string, PickledTensor>& tensors) {
    constexpr size_t kLongestKey = 4096;
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      check_tensor_count(++visited_);
      const std::string_view key = objects_[dict.items[i]].text;
      if (prefix.size() + key.size() > kLongestKey) {
        throw Fault("a key is longer than the limit of ", kLongestKey, " bytes");
      }
      if (is_named_tensor(dict, i)) {
        tensors[prefix + std::string(key)] = tensor_of(objects_[dict.items[i + 1]]);
      }
    }
  }

  std::string_view rest_;
  std::vector<Pickled> objects_;
  std::vector<ObjectId> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, ObjectId> memo_;
  size_t visited_ = 0;
};

}  // namespace

std::map<std::string, PickledTensor> parse_state_dict(std::string_view pickle) {
  if (std::ssize(pickle) > kLongestPickle) {
    throw Fault("its pickle has more bytes than the limit of ", kLongestPickle);
  }
  return PickleReader(pickle).state_dict();
}

}  // namespace shardine::detail
