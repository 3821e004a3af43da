#include "table/consumer.hpp"

#include "core/hash.hpp"
#include "feed/instance.hpp"
#include "pg/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "table/contract.hpp"
#include "table/output_rows.hpp"
#include "table/rule.hpp"

extern "C" {
#include "catalog/pg_authid.h"
#include "utils/uuid.h"
}

namespace trickle::table {

namespace {

constexpr pg::Catalog consumers("output_consumer");
constexpr pg::Catalog consumers_by_table("output_consumer", "output_consumer_by_table");

std::string_view uuid_bytes(Datum uuid) {
    return {DatumGetPointer(uuid), UUID_LEN};
}

Oid lock_key(Datum id) {
    return static_cast<Oid>(core::hash_bytes(uuid_bytes(id)));
}

Consumer from_row(const pg::Row &row) {
    return {.id = row[0],
            .table = row.oid(1),
            .name = row.string(2),
            .owner = row.oid(3),
            .starts_current = DatumGetBool(row[4]),
            .instance = row[5],
            .contract_digest = row[6],
            .contract_generation = row.int8(7),
            .stored = {row.keyword<ConsumerState>(8, state_names), row.string(9)},
            .cursor = {row.int8(10), row.int8(11), row.int8(12)},
            .discarded_through = row.int8(13),
            .bound_to = DatumGetUInt64(row[14]),
            .resnapshot_token = row.is_null(15) ? pg::NullableValue() : row[15]};
}

pg::Vector<Consumer> from_rows(const pg::Vector<pg::Row> &rows) {
    pg::Vector<Consumer> found;
    for (const pg::Row &row : rows)
        found.push_back(from_row(row));
    return found;
}

/// Empty if every batch after the cursor is there, whole.
std::optional<Standing> gap_in_log(const Consumer &consumer, int64 through, Snapshot snapshot) {
    std::optional<Standing> gap;
    MemoryContext scratch = pg::make_context("trickle log check");
    for (int64 token = consumer.cursor.token + 1; token <= through && !gap; token++) {
        CHECK_FOR_INTERRUPTS();
        pg::in_context(scratch, [&] {
            std::optional<OutputBatch> batch = find_batch(consumer.table, token, snapshot);
            if (!batch && token == consumer.cursor.token + 1)
                gap = {ConsumerState::ResnapshotRequired, "HISTORY_EXPIRED"};
            else if (!batch || count_chunks(consumer.table, token, snapshot) != batch->chunks)
                gap = {ConsumerState::Invalidated, "LOG_INCOMPLETE"};
        });
        MemoryContextReset(scratch);
    }
    MemoryContextDelete(scratch);
    return gap;
}

/// DROP ROLE finds the consumers' owners as if they had privileges on the delta relation, and dumps find the consumers
/// in the table's rule.
void publish_consumers(Oid table) {
    if (Oid view = get_log(table).delta_relation; pg::exists(view)) {
        pg::Vector<Oid> owners;
        for (const Consumer &consumer : consumers_of(table))
            if (SearchSysCacheExists1(AUTHOID, consumer.owner))
                owners.intern(consumer.owner);
        deleteSharedDependencyRecordsFor(RelationRelationId, view, 0);
        recordDependencyOnOwner(RelationRelationId, view, pg::owner_of(view));
        for (Oid owner : owners) {
            ObjectAddress dependant{RelationRelationId, view, 0}, role{AuthIdRelationId, owner, 0};
            recordSharedDependencyOn(&dependant, &role, SHARED_DEPENDENCY_ACL);
        }
    }
    store_rule(get_definition(table), stored_query(table));
}

} // namespace

bool Consumer::is_bound_to_this_transaction() const {
    return bound_to != 0 && bound_to == U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
}

std::optional<Consumer> find_consumer(Datum id, Snapshot snapshot) {
    std::optional<pg::Row> row = consumers.find({id}, snapshot);
    return row ? std::optional(from_row(*row)) : std::nullopt;
}

pg::Vector<Consumer> consumers_of(Oid table, Snapshot snapshot) {
    return from_rows(consumers_by_table.select({table}, snapshot));
}

pg::Vector<Consumer> all_consumers(Snapshot snapshot) {
    return from_rows(consumers_by_table.select({}, snapshot));
}

void lock_consumer(Datum id) {
    pg::lock(pg::Lock::Consumer, lock_key(id), ExclusiveLock);
}

bool is_consumer_locked(Datum id) {
    return pg::is_locked(pg::Lock::Consumer, lock_key(id), ExclusiveLock);
}

void store_consumer(const Consumer &consumer) {
    consumers.put({consumer.id}, {consumer.id, consumer.table, CStringGetTextDatum(consumer.name), consumer.owner,
                                  BoolGetDatum(consumer.starts_current), consumer.instance, consumer.contract_digest,
                                  Int64GetDatum(consumer.contract_generation),
                                  CStringGetTextDatum(consumer.stored.name()), pg::text_or_null(consumer.stored.reason),
                                  Int64GetDatum(consumer.cursor.token), Int64GetDatum(consumer.cursor.rows),
                                  Int64GetDatum(consumer.cursor.bytes), Int64GetDatum(consumer.discarded_through),
                                  UInt64GetDatum(consumer.bound_to), consumer.resnapshot_token});
}

Standing standing_of(const Consumer &consumer, Snapshot snapshot, int64 through) {
    if (uuid_bytes(consumer.instance) != uuid_bytes(feed::instance_id()))
        return {ConsumerState::Invalidated, "DATABASE_INSTANCE_CHANGED", false};
    // The generation shows a change that has been undone since, but under which a batch may have been written.
    if (Contract contract = contract_of(compile(consumer.table));
        !is_same_digest(contract.digest, consumer.contract_digest) ||
        contract.generation != consumer.contract_generation)
        return {ConsumerState::Invalidated, "CONTRACT_CHANGED", false};
    OutputLog log = get_log(consumer.table, snapshot);
    if (!pg::exists(log.delta_relation))
        return {ConsumerState::Invalidated, "LOG_INCOMPLETE", false};
    if (!consumer.stored.has_cursor())
        return consumer.stored;
    if (consumer.cursor.token > log.head.token)
        return {ConsumerState::Invalidated, "RECOVERY_INCOMPLETE"};
    return gap_in_log(consumer, std::min(through, log.head.token), snapshot).value_or(consumer.stored);
}

void add_consumer(const Consumer &consumer) {
    OutputLog log = get_log(consumer.table);
    // One that was made under another contract may have other columns, or another owner.
    if (!pg::exists(log.delta_relation) || std::ranges::count(consumers_of(log.table), consumer.contract_generation,
                                                              &Consumer::contract_generation) == 0) {
        pg::drop_relation(log.delta_relation);
        log.delta_relation = create_delta_relation(log.table);
    }
    log.identity_columns = identity_columns(compile(log.table).circuit());
    store_log(log);
    store_consumer(consumer);
    publish_consumers(consumer.table);
}

void remove_consumer(const Consumer &consumer) {
    lock_consumer(consumer.id);
    consumers.remove({consumer.id});
    if (consumers_of(consumer.table).empty())
        close_log(consumer.table);
    else
        trim_log(consumer.table);
    publish_consumers(consumer.table);
}

void withdraw_grants() {
    for (const Consumer &consumer : all_consumers())
        if (Oid view = get_log(consumer.table).delta_relation; pg::has_grants(view)) {
            ereport(WARNING, errcode(ERRCODE_WARNING_PRIVILEGE_NOT_GRANTED),
                    errmsg("no privileges were granted for \"%s\"", get_rel_name(view)),
                    errdetail("Only the owner of its stream table can read a delta relation."));
            pg::lock(pg::Lock::Refresh, consumer.table, ExclusiveLock);
            pg::forget_grants(view);
            publish_consumers(consumer.table);
        }
}

void forget_consumers(Oid table) {
    for (const Consumer &consumer : consumers_of(table)) {
        lock_consumer(consumer.id);
        consumers.remove({consumer.id});
    }
    forget_log(table);
    forget_contract(table);
}

pg::Vector<const char *> consumer_options(Oid table) {
    pg::Vector<const char *> options;
    if (OutputLog log = get_log(table), usual{table};
        log.advisory_bytes != usual.advisory_bytes || log.hard_bytes != usual.hard_bytes)
        options.push_back(psprintf("output_limits=" INT64_FORMAT " " INT64_FORMAT, log.advisory_bytes, log.hard_bytes));
    for (const Consumer &consumer : consumers_of(table))
        options.push_back(psprintf("consumer=%s %s", OidOutputFunctionCall(F_UUID_OUT, consumer.id), consumer.name));
    std::ranges::sort(options, {}, [](const char *option) { return std::string_view(option); });
    return options;
}

bool restore_consumer_option(Oid table, const char *option) {
    const char *equals = strchr(option, '='), *space = equals ? strchr(equals, ' ') : nullptr;
    if (space == nullptr)
        return false;
    std::string_view name(option, equals);
    const char *first = pnstrdup(equals + 1, space - equals - 1), *second = space + 1;
    if (name == "output_limits") {
        OutputLog log = get_log(table);
        log.advisory_bytes = pg_strtoint64(first);
        log.hard_bytes = pg_strtoint64(second);
        store_log(log);
    } else if (name == "consumer") {
        Datum id = DirectFunctionCall1(uuid_in, CStringGetDatum(first));
        // The original may be in this very database, under another schema.
        if (!find_consumer(id))
            store_consumer({id,
                            table,
                            second,
                            pg::owner_of(table),
                            false,
                            PointerGetDatum(palloc0(UUID_LEN)),
                            pg::varlena_datum(""),
                            0,
                            {ConsumerState::Invalidated}});
    }
    return name == "output_limits" || name == "consumer";
}

void refuse_if_consumed(Oid table, const char *what) {
    if (!find_definition(table))
        return;
    // A registration may be under way, unless the table is being dropped.
    const char *name = get_rel_name(table);
    if (name)
        pg::lock(pg::Lock::Refresh, table, ExclusiveLock);
    if (!consumers_of(table).empty())
        ereport(ERROR, errcode(pg::has_consumers),
                errmsg("%s cannot %s while it has output delta consumers",
                       name ? psprintf("stream table \"%s\"", name) : "a stream table", what),
                errhint("Drop them first, with trickle.drop_output_delta_consumer()."));
}

void require_external(const Definition &definition) {
    if (!definition.is_external)
        ereport(ERROR, errcode(pg::wrong_orchestration),
                errmsg("stream table \"%s\" is not EXTERNAL", get_rel_name(definition.table)),
                errhint("Call trickle.set_orchestration_mode() first."));
}

} // namespace trickle::table
