// Writes the batches of a source transaction, and then the checkpoint, in one transaction.
#pragma once

#include "destinations/postgres/merge.hpp"
#include "destinations/postgres/store.hpp"

namespace trickle::destination::postgres {

class Writer {
  public:
    Writer(const Host &host, Client &client, Store &store) : host_(host), client_(client), store_(store) {}

    /// Returns false if it has rejected records.
    bool write(const TrickleBatch &batch);

  private:
    void notice_foreign_keys(const std::string &oids);
    bool needs_spools(const TrickleBatch &batch);
    bool rejects_stray_actions(std::span<const TrickleRecord> records) const;
    std::span<const Table> written_tables() const { return spools_ ? spools_->tables() : tables_; }
    bool moves(const TrickleRecord &record, std::span<const TrickleRecord> records) const;
    bool cannot_move(const TrickleRecord &record, std::span<const TrickleRecord> records) const;
    bool send_folded(std::span<const TrickleRecord> records);
    void reject(std::size_t record, const ServerError &error);
    bool write_in_order(std::span<const TrickleRecord> records, bool checks_at_once);
    void follow_enums(const ServerError &error);
    void advance_sequences(std::span<const TrickleRecord> records);
    void roll_back() { client_.run("ROLLBACK TO batch"); }

    const Host &host_;
    Client &client_;
    Store &store_;
    /// The OIDs of the foreign keys, when the tables were described.
    std::string foreign_keys_;

    // Of the transaction at hand.
    bool is_in_transaction_ = false;
    std::span<const Table> tables_;
    std::optional<Spools> spools_;
};

} // namespace trickle::destination::postgres
