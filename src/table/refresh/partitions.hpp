// The tables that hold the rows of a circuit's sources: each source itself, or its partitions and children.
//
// One that has joined since the last refresh brings all its rows. One that has left takes away the rows that it had
// then, which are those that it has now with its captured changes undone; one that was dropped, with its remains.
// None of that needs a rebuild.
#pragma once

#include "engine/run.hpp"
#include "plan/tuning/tuning.hpp"

namespace trickle::table {

struct Compiled;
struct State;

/// Stored as it is, so it has no padding.
struct Partition {
    /// The index of its source in the circuit.
    int64 source;
    Oid table;
    Oid file;
    /// Changes when its capture breaks or its columns move. Zero while it is broken.
    uint64 capture;

    bool operator==(const Partition &) const = default;
};
/// In order of source, then of table.
using Partitions = pg::Vector<Partition>;

Partitions partitions_of(const plan::Circuit &circuit, int first_source);
/// Never zero.
uint64 digest_of(const Partitions &partitions);
/// Whether the sources consist of the same tables as when they were planned. No lock of ours holds off ATTACH.
bool has_same_tables(const plan::Circuit &circuit);

/// The entry for the same source and table; null if there is none.
const Partition *find_partition(const Partitions &partitions, const Partition &wanted);

/// What happened to the partitions between two refreshes.
class PartitionChanges {
  public:
    /// Raises TK001 if the changes to a part that has stayed are lost. It stops counting at `max_changes`, and
    /// cannot be loaded then.
    PartitionChanges(const Compiled &compiled, const State &state, const core::Frontier &from, const core::Frontier &to,
                     int64 max_changes = INT64_MAX);

    /// Why they cannot be told as rows; null if they can.
    const char *obstacle() const { return obstacle_; }
    bool any_moved() const { return any_moved_; }
    /// The captured changes, plus an estimate of the rows in partitions that have come or gone. Those of shared
    /// arrangements do not count.
    int64 count() const { return count_; }

    /// The same for each source that has any.
    const pg::Vector<plan::Workload::Change> &counts() const { return counts_; }
    /// A bit for each source that has any. Past 64 they share bits.
    uint64 changed_sources() const {
        uint64 bits = 0;
        for (int source = 0; source < changes_.size(); source++)
            bits |= std::rotl(uint64{!changes_[source].empty()}, source);
        return bits;
    }

    struct Read {
        Oid table;
        int64 bytes;
    };
    /// The partitions that had captured changes.
    pg::Vector<Read> read() const;

    const pg::Vector<engine::TableChanges> &of_source(int source) const { return changes_[source]; }
    /// Gives the run its deltas. Returns why it could not, if so.
    const char *load(engine::Run &run) const;

  private:
    void add(const Partition &partition, std::optional<feed::Reader> reader, int contents_weight);

    const plan::Circuit &circuit_;
    /// By source.
    pg::Vector<pg::Vector<engine::TableChanges>> changes_;
    const char *obstacle_ = nullptr;
    bool any_moved_ = false;
    int64 count_ = 0;
    pg::Vector<plan::Workload::Change> counts_;
};

/// Before DROP TABLE of these tables and their children: keeps the rows of those that are one part of a source that
/// goes on.
void keep_rows_of_partitions(std::span<const Oid> dropped);

/// About how many rows the table holds.
double estimated_rows(Oid table);

} // namespace trickle::table
