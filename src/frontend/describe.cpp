#include "frontend/describe.h"

#include "comm/backends.h"
#include "engine/engine.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace shardine::detail {
namespace {

struct Totals {
  int64_t elements = 0;
  int64_t bytes = 0;
  int64_t own_bytes = 0;
  int64_t own_trainable_bytes = 0;
};

Totals totals_of(const ParameterList& parameters, int rank) {
  Totals totals;
  for (const auto& parameter : parameters) {
    const at::Tensor& handle = parameter->binding().handle();
    const int64_t own = parameter->spec().bytes(rank, handle.element_size()).size;
    totals.elements += parameter->options().is_payload ? 0 : parameter->spec().numel();
    if (parameter->storage().holds_values()) {
      totals.bytes += parameter->spec().numel() * handle.element_size();
      totals.own_bytes += own;
    }
    totals.own_trainable_bytes += handle.requires_grad() ? own : 0;
  }
  return totals;
}

/// A line for each way in which weights are treated.
std::string settings_of(const ParameterList& parameters, const Group& group) {
  std::string lines;
  for (const auto& parameter : parameters) {
    const Policy& policy = parameter->policy();
    std::string line = c10::str("strategy ", name_of(policy.strategy));
    if (const RankMesh& mesh = policy.mesh; mesh.shards() > 1 && mesh.replicas() > 1) {
      line += c10::str(", in ", mesh.replicas(), " replicas of ", mesh.shards(), " shards");
    }
    line += c10::str(", on ", parameter->device());
    if (const std::string route = group.communicator().backends().text(parameter->device());
        parameter->device().is_cpu() && group.transport() == "shared memory") {
      line += " through shared memory";
    } else if (!route.empty()) {
      line += " " + route;
    }
    if (policy.precision.param_dtype) {
      line += c10::str(", computing in ", *policy.precision.param_dtype);
    }
    line += parameter->storage().is_offloaded() ? ", offloaded\n" : "\n";
    if (lines.find(line) == std::string::npos) {
      lines += line;
    }
  }
  return lines;
}

}  // namespace

std::string describe_units(const std::shared_ptr<Unit>& root) {
  const Group& group = root->engine->group();
  const Units units = tree_of(root);
  const ParameterList parameters = parameters_of(units);
  int width = 5;
  for (const auto& unit : units) {
    width = std::max(width, static_cast<int>(printable(unit->name).size()));
  }
  std::ostringstream out;
  const auto row = [&](const std::string& name, const auto& elements, const std::string& bytes) {
    out << std::left << std::setw(width) << name << std::right << std::setw(14) << elements
        << std::setw(11) << bytes << '\n';
  };
  out << printable(root->name) << " on " << group.size()
      << (group.size() == 1 ? " rank (" : " ranks (") << group.transport() << ")\n"
      << settings_of(parameters, group);
  row("unit", "parameters", "unsharded");
  for (const auto& unit : units) {
    const Totals totals = totals_of(unit->parameters, 0);
    row(printable(unit->name), totals.elements, readable_bytes(totals.bytes));
  }
  const Totals all = totals_of(parameters, 0);
  row("total", all.elements, readable_bytes(all.bytes));

  const auto holdings = [&](int rank) {
    const Totals totals = totals_of(parameters, rank);
    return c10::str(readable_bytes(totals.own_bytes), " of weights, ",
                    readable_bytes(totals.own_trainable_bytes), " of gradients");
  };
  for (int first = 0, last = 0; first < group.size(); first = ++last) {
    const std::string text = holdings(first);
    while (last + 1 < group.size() && holdings(last + 1) == text) {
      ++last;
    }
    out << (first == last ? c10::str("rank ", first, " holds ")
                          : c10::str("ranks ", first, "-", last, " each hold "))
        << text << '\n';
  }
  return out.str();
}

}  // namespace shardine::detail
