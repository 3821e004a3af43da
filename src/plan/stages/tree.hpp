#pragma once
#include "plan/circuit.hpp"
namespace trickle::plan {
inline Node *value_at(Node *, List *, List *, int64) {
    return nullptr;
}
} // namespace trickle::plan
