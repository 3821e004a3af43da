// Stages that several circuits have in common. Such a stage, with all that it reads, can be a circuit of its own, whose
// table the others read in its place.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

struct Shareable {
    const Stage *stage;
    /// Equal for stages that have the same rows, given the same owner and settings.
    uint64 digest;
};

/// Of a circuit that is not tuned yet, each before those that it reads.
pg::Vector<Shareable> shareable_stages(const Circuit &circuit);

/// The circuit whose rows are the stage's. It takes its stages from `whole`, which is of no use afterwards.
Circuit circuit_of(const Circuit &whole, const Stage &stage);

/// Has the stage's readers read a table that holds its rows. That becomes the last source.
void read_instead(Circuit &circuit, const Stage &stage, Oid table);

} // namespace trickle::plan
