// usage: faults RANKS FAULT
// Trains a model of three units. In the third step, inside unit 'b', the last rank commits FAULT.
// The fault "unconnected" is a job of its own. The variable REPLICAS makes the mesh hybrid.

#include "base/environment.h"
#include "comm/communicator.h"

#include <shardine/shardine.h>

#include <sys/socket.h>
#include <torch/nn/modules/container/functional.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

namespace {

namespace nn = torch::nn;

void commit(const std::string& fault) {
  if (fault == "throw") {
    throw std::runtime_error("the planted fault");
  }
  if (fault == "late") {
    std::this_thread::sleep_for(std::chrono::seconds(8));
  }
  if (fault == "die_with_child" && ::fork() == 0) {
    // Like a DataLoader worker, it keeps the rank's sockets open. It ends when the test closes
    // stdin.
    ::close(STDOUT_FILENO);
    ::close(STDERR_FILENO);
    std::cin.ignore();
    ::_exit(0);
  }
  if (fault.starts_with("die") || fault == "stop") {
    std::ignore = std::raise(fault == "stop" ? SIGSTOP : SIGKILL);
  }
}

void train(const shardine::Group& world, const std::string& fault) {
  bool is_due = false;
  const auto trap = [&](const at::Tensor& x) {
    if (is_due && fault == "die_in_backward") {
      x.register_hook([&](const at::Tensor& /*gradient*/) { commit(fault); });
    } else if (is_due) {
      commit(fault);
    }
    return x;
  };
  nn::Sequential net;
  net->push_back("a", shardine::unit(nn::Linear(5, 5)));
  net->push_back("b", shardine::unit(nn::Sequential(nn::Linear(5, 5), nn::Functional(trap),
                                                    nn::Linear(5, 5))));
  net->push_back("c", shardine::unit(nn::Linear(5, 5)));
  const int replicas = std::stoi(shardine::detail::environment("REPLICAS").value_or("1"));
  const shardine::Mesh mesh{.replicas = replicas, .shards = world.size() / replicas};
  const auto model = shardine::shard(net, world, {.mesh = mesh});
  shardine::optim::SGD optimizer(model.parameters(), {.lr = 0.01});
  for (int64_t step = 0; step < 5 || fault == "forever"; ++step) {
    is_due = step == 2 && world.rank() == world.size() - 1;
    if (is_due && fault == "wrong_cast") {
      net[0]->as<nn::Linear>()->forward(torch::ones({2, 5}));
    }
    model(torch::ones({2, 5})).square().sum().backward();
    optimizer.step();
    optimizer.zero_grad();
    if (step == 0) {
      std::cout << c10::str("rank ", world.rank(), " of ", world.size(), " trains over ",
                            world.transport(), " as ", ::getpid(), "\n")
                << std::flush;
    }
  }
}

int tcp_connections() {
  int count = 0;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    if (::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        peer.ss_family != AF_UNIX) {
      ++count;
    }
  }
  return count;
}

/// Rank 0 waits for a message from rank 5, which dies. Of 8 ranks, they are no peers in agreements.
void wait_for_unconnected_rank(const shardine::Group& world) {
  std::cout << c10::str("rank ", world.rank(), " has ", tcp_connections(), " connections\n")
            << std::flush;
  world.barrier();
  if (world.rank() == 5) {
    commit("die");
  }
  auto& communicator = world.communicator();
  const shardine::detail::Site site{"test", "a first message"};
  communicator.wait(site, communicator.post(site, [&](shardine::detail::Transfer& transfer) {
    if (world.rank() == 0) {
      transfer.receives.push_back({5, torch::zeros(1, torch::kByte)});
    }
  }));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    return 2;
  }
  return shardine::launch({.ranks = std::stoi(argv[1])}, [&](const shardine::Group& world) {
    const std::string fault = argv[2];
    fault == "unconnected" ? wait_for_unconnected_rank(world) : train(world, fault);
  });
}
