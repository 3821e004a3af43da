// Which reads of a stream table are fresh: those that give its query's answer in the reader's own snapshot.
//
// `paths.cpp` puts a scan of ours over each way to read the stored rows. As a statement starts, that scan works out
// what is pending (`pending.hpp`). It then passes the stored rows on, merges a change into them, or evaluates the
// query.
#pragma once

#include "table/definition/definition.hpp"

namespace trickle::table {

enum ReadsSetting { reads_as_table_says, reads_stored, reads_fresh };
/// trickle.reads
extern int reads_setting;
void assign_reads_setting(int value, void *);

/// While it is not zero, every scan that starts shows stored rows.
extern int stored_reads_depth;

template <class Work>
void with_stored_reads(Work work) {
    stored_reads_depth++;
    PG_TRY();
    { work(); }
    PG_FINALLY();
    { stored_reads_depth--; }
    PG_END_TRY();
}

/// Gives a FRESH table, and no other, the statistics object whose expression has the planner load this library.
void fit_loader(const Definition &definition);

/// What became of a read. The counts are in shared memory, since a read writes nothing.
enum class ReadPath { Stored, Merged, Evaluated, Backlogged };
void count_read(Oid table, ReadPath path);
void forget_reads(Oid table);

void install_fresh_reads();

} // namespace trickle::table
