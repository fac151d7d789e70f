#include "flags.h"

#include <getopt.h>

#include <array>
#include <charconv>
#include <limits>
#include <stdexcept>
#include <string_view>

namespace {

int number(const std::string& flag, std::string_view text, int low, int high) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) {
    throw std::invalid_argument(flag + " takes a whole number from " + std::to_string(low) +
                                " to " + std::to_string(high) + ", got '" + std::string(text) +
                                "'.");
  }
  return value;
}

}  // namespace

const char* usage() {
  return "Trains a byte-level GPT, fully sharded.\n\n"
         "usage: gpt --text FILE [--out DIR] [--ranks N] [--steps N] [--seed N]\n\n"
         "  --text FILE  what to learn; its last tenth is held out\n"
         "  --out DIR    for checkpoints and the loss curve; a run resumes from it (default: a new "
         "one in runs/)\n"
         "  --ranks N    processes to start (default 2); under torchrun, srun or mpirun, theirs "
         "count\n"
         "  --steps N    optimizer steps (default 1000)\n"
         "  --seed N     seed of the weights and batches (default 0)\n";
}

Flags parse_flags(int argc, char** argv) {
  constexpr std::array<option, 7> kOptions{{{"text", required_argument, nullptr, 't'},
                                            {"out", required_argument, nullptr, 'o'},
                                            {"ranks", required_argument, nullptr, 'r'},
                                            {"steps", required_argument, nullptr, 'n'},
                                            {"seed", required_argument, nullptr, 's'},
                                            {"help", no_argument, nullptr, 'h'},
                                            {}}};
  Flags flags;
  for (int word = optind, code = 0;
       (code = getopt_long(argc, argv, "+:h", kOptions.data(), nullptr)) != -1; word = optind) {
    switch (code) {
      case 't':
        flags.text = optarg;
        break;
      case 'o':
        flags.out = optarg;
        break;
      case 'r':
        flags.ranks = number("--ranks", optarg, 1, 64);
        break;
      case 'n':
        flags.steps = number("--steps", optarg, 1, 100'000'000);
        break;
      case 's':
        flags.seed = number("--seed", optarg, 0, std::numeric_limits<int>::max());
        break;
      case 'h':
        return {.text = "", .help = true};
      case ':':
        throw std::invalid_argument(std::string(argv[word]) + " needs a value.");
      default:
        throw std::invalid_argument("unknown flag '" + std::string(argv[word]) + "'. See --help.");
    }
  }
  if (optind < argc) {
    throw std::invalid_argument("unexpected argument '" + std::string(argv[optind]) +
                                "'. See --help.");
  }
  if (flags.text.empty()) {
    throw std::invalid_argument("--text FILE is required. See --help.");
  }
  return flags;
}
