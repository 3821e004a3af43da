#include "table/output/consumer.hpp"

#include "core/hash.hpp"
#include "feed/identity.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "table/output/contract.hpp"
#include "table/output/output_rows.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_authid.h"
#include "utils/uuid.h"
}

namespace trickle::table {

namespace {

const pg::Catalog<Consumer> consumers("output_consumer", [](Consumer &row, pg::Columns &column) {
    column("id", row.id, UUIDOID);
    column("starts_current", row.starts_current);
    column("contract_digest", row.contract_digest, BYTEAOID);
    column("contract_generation", row.contract_generation);
    column("state", row.stored.state, state_names);
    column("reason", row.stored.reason);
    column("acknowledged", row.cursor.token);
    column("acknowledged_rows", row.cursor.rows);
    column("acknowledged_bytes", row.cursor.bytes);
    column("discarded_through", row.discarded_through);
    column("bound_to", row.bound_to, XID8OID);
    column("resnapshot_token", row.resnapshot_token, UUIDOID);
    column("consumer", row.number);
    row.identity.bind(column);
});
const auto consumers_by_number = consumers.by("output_consumer_by_number");

Oid lock_key(Datum id) {
    return static_cast<Oid>(core::hash_bytes({DatumGetPointer(id), UUID_LEN}));
}

/// Adds what its row as a consumer of the feed says. Empty if that has gone meanwhile.
std::optional<Consumer> completed(std::optional<Consumer> consumer, Snapshot snapshot) {
    std::optional<feed::Consumer> entry = consumer ? feed::find_consumer(consumer->number, snapshot) : std::nullopt;
    if (!consumer || !entry)
        return std::nullopt;
    consumer->table = entry->leader;
    consumer->name = entry->name;
    consumer->owner = entry->owner;
    return consumer;
}

void insert_consumer(Consumer consumer) {
    consumer.number = feed::add_consumer(
        {InvalidOid, feed::ConsumerKind::OutputDelta, consumer.table, consumer.name, consumer.owner});
    consumers.insert(consumer);
}

void delete_consumer(const Consumer &consumer) {
    lock_consumer(consumer.id);
    consumers.remove({consumer.id});
    feed::remove_consumer(consumer.number);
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

/// DROP ROLE finds the consumers' owners as if they had privileges on the delta relation.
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
}

} // namespace

bool Consumer::is_bound_to_this_transaction() const {
    return bound_to != 0 && bound_to == U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
}

std::optional<Consumer> find_consumer(Datum id, Snapshot snapshot) {
    return completed(consumers.find({id}, snapshot), snapshot);
}

pg::Vector<Consumer> consumers_of(Oid table, Snapshot snapshot) {
    pg::Vector<Consumer> found;
    for (const feed::Consumer &entry : feed::consumers_led_by(table, snapshot))
        if (std::optional<Consumer> consumer = completed(consumers_by_number.find({entry.id}, snapshot), snapshot))
            found.push_back(*consumer);
    return found;
}

pg::Vector<Consumer> all_consumers(Snapshot snapshot) {
    pg::Vector<Consumer> found;
    for (const Consumer &row : consumers_by_number.select({}, snapshot))
        if (std::optional<Consumer> consumer = completed(row, snapshot))
            found.push_back(*consumer);
    return found;
}

void lock_consumer(Datum id) {
    pg::lock(pg::Lock::OutputConsumer, lock_key(id), ExclusiveLock);
}

bool is_consumer_locked(Datum id) {
    return pg::is_locked(pg::Lock::OutputConsumer, lock_key(id), ExclusiveLock);
}

void store_consumer(const Consumer &consumer) {
    consumers.put(consumer);
}

Standing standing_of(const Consumer &consumer, Snapshot snapshot, int64 through) {
    if (consumer.identity.difference().database)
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

Standing visible_standing(const Consumer &consumer) {
    Standing standing = consumer.stored;
    pg::peek([&] {
        pg::shorten_lock_waits();
        standing = standing_of(consumer, nullptr, consumer.cursor.token);
    });
    return standing;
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
    insert_consumer(consumer);
    publish_consumers(consumer.table);
}

void remove_consumer(const Consumer &consumer) {
    delete_consumer(consumer);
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
    std::ranges::for_each(consumers_of(table), delete_consumer);
    forget_log(table);
    forget_contract(table);
}

pg::Vector<const char *> consumer_options(Oid table, Snapshot snapshot) {
    pg::Vector<const char *> options;
    if (OutputLog log = get_log(table, snapshot), usual{table};
        log.advisory_bytes != usual.advisory_bytes || log.hard_bytes != usual.hard_bytes)
        options.push_back(psprintf("output_limits=" INT64_FORMAT " " INT64_FORMAT, log.advisory_bytes, log.hard_bytes));
    for (const Consumer &consumer : consumers_of(table, snapshot))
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
            insert_consumer({id,
                             table,
                             second,
                             pg::owner_of(table),
                             false,
                             {},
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

pg::Vector<feed::Report> report_output_consumer(const feed::Consumer &entry) {
    std::optional<Consumer> consumer = completed(consumers_by_number.find({entry.id}), nullptr);
    if (!consumer || !pg::exists(entry.leader) ||
        !(has_privs_of_role(GetUserId(), entry.owner) || pg::has_admin_role(pg::AdminRole::Viewer)))
        return {};
    Standing standing = visible_standing(*consumer);
    // Listing batches writes nothing, so all that is in the log counts as delivered.
    LogPosition head = get_log(consumer->table).head, cursor = consumer->cursor;
    feed::Report report{consumer->table, standing.name(),
                        standing.state == ConsumerState::Active ? feed::Demand::OnRequest : feed::Demand::None,
                        head.token, cursor.token};
    if (standing.has_cursor()) {
        report.queued_transactions = head.token - cursor.token;
        report.queued_changes = head.rows - cursor.rows;
        report.queued_bytes = head.bytes - cursor.bytes;
        if (std::optional<OutputBatch> next = find_batch(consumer->table, cursor.token + 1))
            report.oldest = next->created_at;
    }
    report.reseed_reason = standing.has_cursor() ? entry.reseed_reason : standing.reason;
    return {report};
}

void require_external(const Definition &definition) {
    if (!definition.is_external)
        ereport(ERROR, errcode(pg::wrong_orchestration),
                errmsg("stream table \"%s\" is not EXTERNAL", get_rel_name(definition.table)),
                errhint("Call trickle.set_orchestration_mode() first."));
}

} // namespace trickle::table
