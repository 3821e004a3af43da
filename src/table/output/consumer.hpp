// The consumers of output deltas.
//
// What a consumer was told to be is stored. Whether it can go on is worked out each time that it is looked at, so a
// restore, a clone or a changed contract needs to write nothing to stop it.
#pragma once

#include "table/output/output_log.hpp"
#include "feed/identity.hpp"
#include "feed/consumers/consumer.hpp"

namespace trickle::table {

enum class ConsumerState { Active, Paused, ResnapshotRequired, Invalidated };
inline constexpr const char *state_names[] = {"ACTIVE", "PAUSED", "RESNAPSHOT_REQUIRED", "INVALIDATED"};

struct Standing {
    ConsumerState state;
    const char *reason = nullptr;
    /// False if only a new registration will do.
    bool can_resnapshot = true;

    const char *name() const { return state_names[static_cast<int>(state)]; }
    bool has_cursor() const { return state == ConsumerState::Active || state == ConsumerState::Paused; }
};

/// A row of trickle_store.output_consumer, and what its row as a consumer of the feed says.
struct Consumer {
    Datum id;
    Oid table;
    const char *name;
    Oid owner;
    bool starts_current;
    feed::Identity identity;
    Datum contract_digest;
    int64 contract_generation;
    Standing stored;
    LogPosition cursor = {};
    int64 discarded_through = 0;
    core::Xid bound_to = 0;
    pg::NullableValue resnapshot_token = {};
    feed::ConsumerId number = InvalidOid;

    bool is_bound_to_this_transaction() const;
    /// Whether the batches after its cursor are kept for it.
    bool keeps_place() const { return stored.has_cursor() || is_bound_to_this_transaction(); }
};

std::optional<Consumer> find_consumer(Datum id, Snapshot snapshot = nullptr);
pg::Vector<Consumer> consumers_of(Oid table, Snapshot snapshot = nullptr);
pg::Vector<Consumer> all_consumers(Snapshot snapshot = nullptr);

/// Keeps others from changing the consumer until this transaction ends.
void lock_consumer(Datum id);
bool is_consumer_locked(Datum id);
void store_consumer(const Consumer &consumer);

/// What the consumer really is. It checks the log as far as `through`, or to its head.
Standing standing_of(const Consumer &consumer, Snapshot snapshot, int64 through = INT64_MAX);

/// The same for a report. Planning its table can meet a lock or an error, which must not hide every other row.
Standing visible_standing(const Consumer &consumer);

// These need the table's refresh lock.

void add_consumer(const Consumer &consumer);
void remove_consumer(const Consumer &consumer);
/// Removes the consumers, the log and the contract of a table that is no stream table any more.
void forget_consumers(Oid table);

/// Undoes grants on delta relations. They would give nothing, and put in dumps a name that a restore does not have.
void withdraw_grants();

/// What a dump is to carry of the table's consumers and limits, as name=value.
pg::Vector<const char *> consumer_options(Oid table, Snapshot snapshot);
/// Takes one of those back. A restored consumer is of another instance, and so is INVALIDATED.
bool restore_consumer_option(Oid table, const char *option);

/// Raises if the table has consumers. `what` completes "cannot".
void refuse_if_consumed(Oid table, const char *what);
/// A feed::ConsumerMethods::report.
pg::Vector<feed::Report> report_output_consumer(const feed::Consumer &entry);

void require_external(const Definition &definition);

} // namespace trickle::table
