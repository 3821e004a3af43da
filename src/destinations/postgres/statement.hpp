// One statement for many records. Foreign keys are checked at its end, so the order of its tables does not matter.
#pragma once

#include "destinations/postgres/table.hpp"

#include <map>
#include <optional>

namespace trickle::destination::postgres {

/// The parts of a WITH that changes rows.
class Steps {
  public:
    /// Returns its name. Those that are ordered run in turn, and the others after them.
    std::string add(const std::string &sql, bool is_ordered);
    /// Empty if there are none.
    std::string sql() const { return steps_.empty() ? "" : "WITH " + steps_ + " SELECT " + order_; }

  private:
    std::string steps_, order_;
    int count_ = 0;
};

/// How to bring a table's rows, as t, in line with those of a source, as r, whose columns are c0, c1 and so on.
struct Upsert {
    const Table &table;
    const TrickleTarget &target;
    /// A subquery r. It has the row's number as n.
    std::string source;
    /// Whether t is the row of r.
    std::string match;
    /// It is found by another key than it is to have.
    bool moves = false;
    /// Rows that are as they should be are left alone.
    bool spares_equal = false;

    void add_insert(Steps &steps, const std::string &condition = "") const;
    /// Updates the rows that are there, and inserts the others. `count` spares it the search for those if it is known.
    void add_to(Steps &steps, std::optional<std::size_t> count = {}) const;
};

class Statement {
  public:
    Statement(std::span<const TrickleTarget> targets, std::span<const Table> tables)
        : targets_(targets), tables_(tables) {}

    /// No two may have the same key, and a TRUNCATE may share the statement only with others. A row that is wrongly
    /// said to be fresh makes it fail.
    void add(const TrickleRecord &record, bool is_fresh);

    /// Whatever its operation and its key are.
    void add_insert(const TrickleRecord &record) { groups_[{Action::Insert, record.target}].push_back(record.values); }
    /// For a row that gets another key.
    void add_move(const TrickleRecord &old_key, const TrickleRecord &row);
    /// Does nothing if it has no records.
    void send(Client &client) const;
    /// The FROM and WHERE of the queries that find its records' rows, as t.
    std::vector<std::pair<std::string, Parameters>> searches() const;

  private:
    /// In the order in which they take effect, which frees a unique value before it is taken.
    enum class Action { Truncate, Delete, Move, Put, Insert };

    struct Kind {
        Action action;
        std::uint32_t target;
        /// The columns of the key that are null, and so need another condition.
        std::vector<std::int32_t> nulls;

        bool operator<(const Kind &other) const {
            return std::tie(action, target, nulls) < std::tie(other.action, other.target, other.nulls);
        }
    };
    using Rows = std::vector<const TrickleText *>;

    std::string source_of(const Kind &kind, const Rows &rows, Parameters &parameters) const;
    std::string condition_of(const Kind &kind) const;

    std::span<const TrickleTarget> targets_;
    std::span<const Table> tables_;
    std::map<Kind, Rows> groups_;
    /// For each row of a Move.
    std::map<Kind, Rows> old_keys_;
};

/// Whether the second record is the INSERT of the same change of key as the first one's DELETE.
inline bool is_change_of_key(const TrickleRecord &first, const TrickleRecord &second) {
    return first.operation == TRICKLE_DELETE && second.part == 1 && first.position == second.position &&
           first.ordinal == second.ordinal;
}

/// Whether Statement::add_move() can take such a change, and has to because deleting the row would set off an action.
bool needs_move(const Table &table, const TrickleTarget &target);

bool is_of_key(const TrickleTarget &target, std::size_t column);

/// The columns that can be written.
std::string column_list(const Table &table);

} // namespace trickle::destination::postgres
