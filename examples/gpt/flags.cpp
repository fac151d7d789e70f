#include "flags.h"

#include "text.h"

#include <argp.h>

#include <array>
#include <charconv>
#include <climits>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace {

/// The flags that have no letter.
enum Key : uint8_t { kMuon = 1, kNoClipping, kBf16, kSmallState, kStepInBackward };

constexpr std::array<argp_option, 13> kOptions{{
    {"text", 't', "FILE", 0, "what to learn; its last tenth is held out (required)", 0},
    {"out", 'o', "DIR", 0,
     "for checkpoints and the loss curve; a run resumes from it (default: a new one in runs/)", 0},
    {"ranks", 'r', "N", 0,
     "processes to start (default 2); under torchrun, srun or mpirun, theirs count", 0},
    {"replicas", 'p', "N", 0,
     "copies of the model, each sharded over its share of the ranks (default 1)", 0},
    {"steps", 'n', "N", 0, "optimizer steps (default 1000)", 0},
    {"seed", 's', "N", 0, "seed of the weights and batches (default 0)", 0},
    {"muon", kMuon, nullptr, 0, "Muon for the blocks' matrices, and AdamW for the rest", 0},
    {"no-clipping", kNoClipping, nullptr, 0, "leave the gradients' norm as it is", 0},
    {"bf16", kBf16, nullptr, 0, "bf16 weights, rounded at random, with no fp32 copy", 0},
    {"int8-state", kSmallState, nullptr, 0, "keep the optimizer's state in 8 bits", 0},
    {"step-in-backward", kStepInBackward, nullptr, 0, "keep no gradients; implies --no-clipping",
     0},
    {nullptr, 'h', nullptr, OPTION_HIDDEN, nullptr, 0},
}};

error_t take_flag(int key, char* value, argp_state* state) {
  Flags& flags = *static_cast<Flags*>(state->input);
  const auto number = [&](const char* flag, int low, int high) {
    const std::string_view text = value;
    int result = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), result);
    if (error != std::errc() || end != text.end() || result < low || result > high) {
      argp_error(state, "%s takes a whole number from %d to %d, got '%s'.", flag, low, high,
                 printable(text).c_str());
    }
    return result;
  };
  switch (key) {
    case 't':
      flags.text = value;
      break;
    case 'o':
      flags.out = value;
      break;
    case 'r':
      flags.ranks = number("--ranks", 1, 64);
      break;
    case 'p':
      flags.replicas = number("--replicas", 1, INT_MAX);
      break;
    case 'n':
      flags.steps = number("--steps", 1, 100'000'000);
      break;
    case 's':
      flags.seed = number("--seed", 0, INT_MAX);
      break;
    case kMuon:
      flags.muon = true;
      break;
    case kBf16:
      flags.bf16 = true;
      break;
    case kSmallState:
      flags.small_state = true;
      break;
    case kStepInBackward:
      flags.step_in_backward = true;
      [[fallthrough]];
    case kNoClipping:
      flags.clips = false;
      break;
    case 'h':
      argp_state_help(state, stdout, ARGP_HELP_STD_HELP);
      break;
    case ARGP_KEY_ARG:
      argp_error(state, "unexpected argument '%s'.", printable(value).c_str());
      break;
    default:
      return ARGP_ERR_UNKNOWN;
  }
  return 0;
}

}  // namespace

Flags parse_flags(int argc, char** argv) {
  for (const std::string word : std::span(argv, argc)) {
    if (word.starts_with('-') && printable(word) != word) {  // argp would echo it as it is
      throw std::invalid_argument("the flag '" + word + "' has a character that is not printable.");
    }
  }
  argp parser{};
  parser.options = kOptions.data();
  parser.parser = take_flag;
  parser.doc = "Trains a byte-level GPT, fully sharded.";
  argp_err_exit_status = 2;
  Flags flags;
  argp_parse(&parser, argc, argv, 0, nullptr, &flags);
  if (flags.muon && flags.step_in_backward) {
    throw std::invalid_argument("--muon steps after the backward. Leave --step-in-backward out.");
  }
  if (flags.text.empty()) {
    throw std::invalid_argument("--text FILE is required. See --help.");
  }
  return flags;
}
