// A sync's place in the destination's database: its tables, live or staged, and its row of trickle_checkpoint.
#pragma once

#include "destinations/postgres/table.hpp"

namespace trickle::destination::postgres {

inline constexpr const char *of_this_sync = " WHERE sync = $1 AND is_staged = $2::text::boolean";

class Store {
  public:
    Store(const Host &host, Client &client) : host_(host), client_(client) {}

    std::string name_of(std::size_t target, bool is_staged) const;
    /// Empty if one is missing. With `held`, a target that is left out counts only if it is among those.
    std::string oids_of(bool is_staged, const std::string *held = nullptr);
    std::string left_out_oids();
    /// Those that it writes to. They are described once, until forget_tables().
    std::span<const Table> tables();
    void forget_tables() { tables_.clear(); }

    /// The parameters of `of_this_sync`, and then these.
    Parameters checkpoint_key(const std::vector<std::string> &more = {}) const;
    /// Returns the OIDs of its tables. Throws Fenced unless it is as expected.
    std::string lock_checkpoint(const char *expected);

    // These throw Refusal if the data is at fault.
    void run_or_refuse(const std::string &sql);
    void run_merge(const std::string &sql);

  private:
    const Host &host_;
    Client &client_;
    std::vector<Table> tables_;
};

} // namespace trickle::destination::postgres
