#pragma once

#include <stdexcept>

namespace shardine {

/// What Shardine throws when an operation cannot go on. The text starts with `[shardine.<where>]`.
/// A bad argument throws `std::invalid_argument` instead.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The cause lies with another rank: it failed, died or missed the deadline.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardine
