#pragma once

// The whole API. Nothing in `shardine::detail` is part of it, and of `shardine::optim::rules` only
// the options are.

#include <shardine/autocast.h>
#include <shardine/checkpoint.h>
#include <shardine/error.h>
#include <shardine/exported.h>
#include <shardine/group.h>
#include <shardine/launch.h>
#include <shardine/optim/clip.h>
#include <shardine/optim/grad_scaler.h>
#include <shardine/optim/optimizer.h>
#include <shardine/optim/schedule.h>
#include <shardine/policies.h>
#include <shardine/shard.h>
#include <shardine/sharded.h>
#include <shardine/summary.h>
#include <shardine/train/parity.h>
#include <shardine/train/trainer.h>
#include <shardine/unit.h>
