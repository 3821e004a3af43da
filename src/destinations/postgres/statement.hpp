// One statement for many records. Foreign keys are checked at its end, so the order of its tables does not matter.
#pragma once

#include "destinations/postgres/table.hpp"

#include <map>

namespace trickle::destination::postgres {

class Statement {
  public:
    Statement(std::span<const TrickleTarget> targets, std::span<const Table> tables)
        : targets_(targets), tables_(tables) {}

    /// No two may have the same key, and a TRUNCATE may share the statement only with others. A row that is wrongly
    /// said to be fresh makes it fail.
    void add(const TrickleRecord &record, bool is_fresh);

    /// Does nothing if it has no records.
    void send(Client &client) const;

  private:
    /// In the order in which they take effect, which frees a unique value before it is taken.
    enum class Action { Truncate, Delete, Put, Insert };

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
};

/// The columns that can be written.
std::string column_list(const Table &table);

} // namespace trickle::destination::postgres
