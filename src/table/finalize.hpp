#pragma once

#include "table/compiled.hpp"

namespace trickle::table {

/// A refresh whose rows are written.
struct Finished {
    Outcome outcome;
    /// The changes that it has taken in.
    core::Frontier frontier;
    Moment moment;
    /// By stage; empty if nothing ran.
    pg::Vector<engine::StageActivity> activity;
};

/// The one end of every refresh, in its transaction. Completes the outcome.
void finalize(const Compiled &compiled, State &state, Finished &refresh, Initiator initiator);

/// About how many rows the table's sources hold.
double source_rows(const Compiled &compiled);

/// Lets go of the changes that the table has read, and of the tables that it no longer reads.
void clean_up_sources(const Compiled &compiled);

} // namespace trickle::table
