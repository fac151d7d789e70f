#pragma once

// Note [Values]
// All state is JSON, in which {"$tensor": ...} stands for a tensor. A front end puts there an index
// into a list of tensors, and a manifest the tensor's key. A model is the object of its tensors by
// name, and two names of one tensor are a tie. An object with one key that starts with "$" is a
// tag, for what JSON lacks; only a front end builds values from the other tags.

#include "checkpoint/format/json.h"

#include <c10/util/FunctionRef.h>

namespace shardine::detail {

inline constexpr const char* kTensorTag = "$tensor";
/// A tensor subclass, by its inner tensors.
inline constexpr const char* kSubclassTag = "$subclass";

/// What stands under the tensor tag, or null if this is no tensor.
const Json* tensor_in(const Json& value);

/// Visits what stands under each tensor tag.
void each_tensor_in(const Json& value, c10::function_ref<void(const Json&)> visit);

using PathVisitor = c10::function_ref<void(Json&, const std::string& path)>;

/// The same, to change it. The path leads from `root` through keys and indices, as in
/// `root.name[2]["a.b"]`. It is the same in any order of a dict's keys, and differs between keys.
void each_tensor_in(Json& value, const std::string& root, PathVisitor visit);

/// The same with paths for people to read, `root.name.2.a.b`, of which two may be alike.
void each_named_tensor_in(Json& value, const std::string& root, PathVisitor visit);

/// A number as a value. JSON has no infinity or NaN, so those get a tag.
Json number_value(double number);
/// The reverse. Throws a `Fault` if the value is not a number.
double number_in(const Json& value);

/// Without the tags that only say which Python type holds it.
const Json& untagged(const Json& value);

}  // namespace shardine::detail
