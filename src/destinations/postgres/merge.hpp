// Writing many rows to tables that foreign keys link.
//
// A plain foreign key is checked at the end of each statement, so a transaction of several batches is first written to
// temporary copies, its *spools*. One statement then merges those into the tables, as it does the staged tables of a
// rebuild. It deletes only the rows that are gone wherever an ON DELETE action would notice.
#pragma once

#include "destinations/postgres/statement.hpp"

namespace trickle::destination::postgres {

struct Merge {
    std::uint32_t target;
    /// The table with the new rows.
    std::string from;
    /// The table with the keys that have been deleted, or empty if `from` has all the rows that there are.
    std::string deleted;
};

/// Returns the statement.
std::string merge(std::span<const TrickleTarget> targets, std::span<const Table> tables, std::span<const Merge> merges);

/// For one transaction.
class Spools {
  public:
    /// Creates them for the tables that are linked.
    Spools(Client &client, std::span<const TrickleTarget> targets, std::span<const Table> tables);

    /// To write to in place of the real ones.
    std::span<const Table> tables() const { return stand_ins_; }
    /// Notes the deletions and truncations of a batch that has been written to those.
    void note(Client &client, std::span<const TrickleRecord> records);
    std::string merge() const { return postgres::merge(targets_, tables_, merges_); }

  private:
    std::span<const TrickleTarget> targets_;
    std::span<const Table> tables_;
    std::vector<Table> stand_ins_;
    std::vector<Merge> merges_;
};

/// Moves the sequences of the table's columns past the greatest values in those rows, so that the destination can take
/// over. Without rows, past those in the table.
void advance_sequences(Client &client, const Table &table,
                       std::optional<std::span<const TrickleText *const>> rows = {});

} // namespace trickle::destination::postgres
