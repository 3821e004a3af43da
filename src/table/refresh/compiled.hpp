// Each backend's cache of planned stream tables.
#pragma once

#include "engine/run.hpp"
#include "table/definition/definition.hpp"
#include "table/refresh/state.hpp"
#include "plan/dependencies/foundations.hpp"
#include "plan/tuning/sharing.hpp"
#include "table/rollups/horizon.hpp"

namespace trickle::table {

struct Compiled {
    Definition definition;
    /// Its key is the declared one if there is one. Its storage is empty if any of it is missing.
    engine::Program program;
    /// Only for a rollup: its condition, and the keys that its circuit is confined to.
    const Horizon *horizon = nullptr;
    plan::Confinement confinement = {};
    /// The stream tables that the query reads.
    pg::Vector<Oid> upstream = {};
    /// The digests of the stages that it could share. For a shared arrangement, that of its own.
    pg::Vector<uint64> shareable = {};
    /// The shared arrangements that it reads, and those that it could read in place of stages of its own.
    pg::Vector<Compiled *> shared = {};
    mutable pg::Vector<Oid> joinable = {};
    /// Only for a shared arrangement: the stream table whose query it is planned from.
    const Compiled *subscriber = nullptr;
    /// Only for an IMMEDIATE table: what its writers may name, in order of OID.
    pg::Vector<Oid> written_through = {};
    /// Likewise: whether its query has a function or an enum of the users', or searches text.
    bool uses_definitions = false;
    /// Changes with anything that calls for a new fill: the query, or the table's owner or columns.
    uint64 fingerprint = 0;
    /// That of its circuit alone, before tuning.
    uint64 untuned_fingerprint = 0;
    plan::Foundations foundations = {};
    /// The high half is for those of its own columns, and the low half for all that the query uses.
    uint64 collation_versions = 0;
    /// The owner's own values of custom settings, if the query or its functions may read any.
    std::optional<uint64> login_settings = {};
    /// A new one may hold other rows.
    Oid own_file = InvalidOid;
    Partitions partitions = {};
    uint64 partitions_digest = 0;
    /// Of those that are captured from the WAL, one for each slot that they name.
    pg::Vector<Oid> decoded = {};
    /// The relations that it reads, but for partitions and children that hold rows and are read only through a parent.
    pg::Vector<Oid> main_relations = {};
    /// By source. Their columns count the source's from 1.
    pg::Vector<feed::Route> routes = {};
    /// If its query can be changed only by changes to relations and collations, it has no use for other news.
    bool rests_only_on_relations = false;
    /// Else, unless it looks names up as it runs: those of the functions that it rests on, in the server's cache.
    pg::Vector<uint32> function_hashes = {};
    /// For fresh reads: a frontier at which nothing was pending; and for some columns of the result, the keys that the
    /// sources have for them.
    mutable std::optional<core::Frontier> current_at = {};
    struct SourceKeys {
        int column;
        List *keys;
    };
    mutable pg::Vector<SourceKeys> source_keys = {};
    mutable bool has_tidied = false;
    /// When it last had a refresh that stored anything, in this backend.
    mutable TimestampTz worked_at = 0;
    /// The stages failed on data that the query itself does not, so the table holds the query's own answer and
    /// they hold nothing. Its storage is then only the table.
    bool is_bypassed = false;
    /// Whether its buffers have been seen whole. No backend outlives the crash that would empty them.
    bool has_whole_buffers = false;
    /// False once something that it was planned from has changed.
    bool is_current = false;

    const plan::Circuit &circuit() const { return program.circuit; }
    /// For when the stages have failed.
    Query *query_as_written() const;
    /// Whether one stream table is all that it reads, so that it is right whenever that was refreshed.
    bool follows_one_table() const;
    /// Why what is stored cannot be brought up to date by changes or by a difference; null if it can.
    const char *reason_to_reinitialize(const State &state) const;
    /// Whether its indexes were built under another version of a collation.
    bool may_be_out_of_order(const State &state) const;
    bool has_partitions_of(const State &state) const { return state.partitions_digest == partitions_digest; }
    /// For reading the feed.
    feed::ConsumerId routed_consumer() const {
        return std::ranges::all_of(routes, &feed::Route::empty) ? InvalidOid : definition.table;
    }
    /// After compile_lazily(): locks the partitions that may have changed since the state's refresh; with none, all.
    void lock_partitions(const State *state) const;
    /// Whether its sources still have the tables and files that it was planned for. No lock of ours holds off ATTACH.
    bool is_as_planned(const State &state) const;
    /// Whether a source has a table that it may not be subscribed to.
    bool has_new_partitions(const State &state) const;
    /// Whether nothing but captured changes, and the clock, can have made the table stale.
    bool is_as_last_refreshed(const State &state) const;
};

/// Locks all that the table reads. The result lasts until the transaction ends, or until free_evicted_plans().
Compiled &compile(Oid table);
/// The same, but it may lock only the main relations. A source can have thousands of partitions, of which few change.
Compiled &compile_lazily(Oid table);
/// Within run_as_table(): the untuned circuit that the table would have with this query.
plan::Circuit circuit_for(const Definition &definition, const Query *query,
                          const plan::Confinement *confinement = nullptr);
/// Within run_as_table(). The result is not cached.
Compiled *plan_shared(const Compiled &subscriber, Oid arrangement, uint64 digest);
/// Within run_as_table(): whether two plans of a rollup differ only in the keys that they are confined to.
bool is_planned_alike(const Compiled &old, const Compiled &next);
/// Its plan if this backend has a current one. It locks nothing, so that is only a hint.
const Compiled *find_compiled(Oid table);
/// If this backend has many plans, drops those of tables that it has only looked at of late.
void drop_idle_plans();
/// Within run_as_table(): chooses anew how it is tuned and what it shares, or with no workload drops both. Returns
/// whether that has changed the circuit, which then has no storage.
bool retune(Compiled &compiled, plan::Tuning &tuning, const plan::Workload *workload);
/// For where no caller can be holding a result of compile().
void free_evicted_plans();

/// Within run_as_table(): keeps the query's functions from reading the custom settings or the process of whoever
/// refreshes.
void hide_session(const Compiled &compiled);

} // namespace trickle::table
