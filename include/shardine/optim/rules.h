#pragma once

#include <shardine/optim/rules/adadelta.h>
#include <shardine/optim/rules/adafactor.h>
#include <shardine/optim/rules/adagrad.h>
#include <shardine/optim/rules/adam.h>
#include <shardine/optim/rules/adamax.h>
#include <shardine/optim/rules/adamw.h>
#include <shardine/optim/rules/asgd.h>
#include <shardine/optim/rules/lion.h>
#include <shardine/optim/rules/muon.h>
#include <shardine/optim/rules/nadam.h>
#include <shardine/optim/rules/radam.h>
#include <shardine/optim/rules/rmsprop.h>
#include <shardine/optim/rules/rprop.h>
#include <shardine/optim/rules/sgd.h>

/// The table of rules. Every executor is made from it, and each optimizer of both languages.
// clang-format off
#define SHARDINE_RULES(ROW) \
  ROW(SGD)                  \
  ROW(Adam)                 \
  ROW(AdamW)                \
  ROW(NAdam)                \
  ROW(RAdam)                \
  ROW(Adamax)               \
  ROW(Adagrad)              \
  ROW(Adadelta)             \
  ROW(RMSprop)              \
  ROW(Rprop)                \
  ROW(ASGD)                 \
  ROW(Lion)                 \
  ROW(Muon)                 \
  ROW(Adafactor)
// clang-format on
