// Reads a target's rows back, and passes them to the host. A table that is missing has none.
#pragma once

#include "destinations/postgres/table.hpp"

namespace trickle::destination::postgres {

class Reader {
  public:
    Reader(const Host &host, Client &client, std::uint32_t target, const std::string &name);

    void scan();
    void look_up(std::span<const TrickleRecord> keys);
    /// The cursor is the number of a block, and the sum of the files' numbers.
    std::string list_keys(const std::string &cursor);

  private:
    /// `rest` follows the select list, and calls the table t.
    void report(const std::string &rest, const Parameters &parameters = {}, bool has_keys_only = false);
    const Table &table() const { return tables_[target_]; }

    const Host &host_;
    Client &client_;
    std::uint32_t target_;
    /// Only the target's own is described. Empty if that is missing.
    std::vector<Table> tables_;
};

} // namespace trickle::destination::postgres
