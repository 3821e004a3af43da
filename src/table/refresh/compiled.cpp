#include "table/refresh/compiled.hpp"

#include "core/hash.hpp"
#include "engine/storage/arrangement.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "plan/stages/types.hpp"
#include "table/definition/guard.hpp"
#include "feed/identity.hpp"
#include "table/immediate/immediate.hpp"
#include "table/definition/rule.hpp"
#include "plan/dependencies/settings.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/settle.hpp"
#include "feed/buffers/writers.hpp"
#include "table/refresh/key.hpp"
#include "table/refresh/routes.hpp"
#include "plan/dependencies/purity.hpp"
#include "table/refresh/shared.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/rollup.hpp"
#include "table/rollups/target.hpp"
#include "pg/session/policy_guard.hpp"

extern "C" {
#include "utils/rls.h"
}

namespace trickle::table {

namespace {

struct Entry {
    Oid table;
    Compiled *compiled;
};

HTAB *cache = nullptr;
/// Counts invalidations of any kind, to notice one that arrives while a table is being planned.
uint64 invalidations = 0;

bool depends_on(const Compiled &compiled, Oid relation) {
    const pg::Vector<engine::Locator> &storage = compiled.program.storage;
    return relation == compiled.definition.table ||
           std::ranges::any_of(compiled.shared,
                               [&](const Compiled *shared) { return depends_on(*shared, relation); }) ||
           compiled.circuit().relations.contains(relation) || compiled.circuit().type_relations.contains(relation) ||
           compiled.foundations.relations.contains(relation) ||
           std::any_of(storage.begin(), storage.end(), [&](const engine::Locator &l) { return l.table == relation; });
}

template <class Concerns>
void invalidate_if(Concerns concerns) {
    invalidations++;
    HASH_SEQ_STATUS scan;
    hash_seq_init(&scan, cache);
    while (auto *entry = static_cast<Entry *>(hash_seq_search(&scan)))
        entry->compiled->is_current = entry->compiled->is_current && !concerns(*entry->compiled);
}

void invalidate_by_catalog(Datum, int catalog, uint32 hash) {
    invalidate_if([&](const Compiled &compiled) {
        if (hash == 0 || catalog == COLLOID || catalog == DATABASEOID || catalog == AMOPOPID)
            return true;
        return !compiled.rests_only_on_relations && (catalog != PROCOID || compiled.foundations.has_unbound_names ||
                                                     compiled.function_hashes.contains(hash));
    });
}

void create_cache() {
    HASHCTL shape = {};
    shape.keysize = sizeof(Oid);
    shape.entrysize = sizeof(Entry);
    cache = hash_create("trickle stream tables", 16, &shape, HASH_ELEM | HASH_BLOBS);
    CacheRegisterRelcacheCallback(
        [](Datum, Oid relation) {
            invalidate_if(
                [&](const Compiled &compiled) { return !OidIsValid(relation) || depends_on(compiled, relation); });
        },
        0);
    // Functions and operators may be inlined into plans, constraints of domains too, and roles and the
    // database's owner decide on row security. The labels of an enum are part of what a query means.
    for (int catalog : {AMOPOPID, AUTHOID, AUTHMEMROLEMEM})
        CacheRegisterSyscacheCallback(catalog, invalidate_by_catalog, 0);
    plan::watch_foundations(invalidate_by_catalog);
    // Each new table brings a type, so this concerns only the tables for which a name may come to mean that.
    CacheRegisterSyscacheCallback(
        TYPEOID,
        [](Datum, int, uint32) {
            HASH_SEQ_STATUS scan;
            hash_seq_init(&scan, cache);
            while (auto *entry = static_cast<Entry *>(hash_seq_search(&scan)))
                entry->compiled->is_current &= !entry->compiled->foundations.has_unbound_names;
        },
        0);
}

void note_dependencies(Compiled &compiled) {
    const plan::Circuit &circuit = compiled.circuit();
    pg::Vector<Oid> functions = plan::meaning_of(circuit.query).functions;
    functions.append(compiled.foundations.functions);
    for (Oid function : functions)
        compiled.function_hashes.push_back(GetSysCacheHashValue1(PROCOID, ObjectIdGetDatum(function)));
    compiled.rests_only_on_relations =
        functions.empty() && compiled.foundations.digest == 0 && !compiled.foundations.has_unbound_names &&
        !circuit.rewritten &&
        std::ranges::all_of(plan::types_in(circuit.query), [](Oid type) { return type < FirstNormalObjectId; }) &&
        std::ranges::all_of(circuit.relations,
                            [](Oid relation) { return check_enable_rls(relation, InvalidOid, true) == RLS_NONE; }) &&
        !pg::any_node(circuit.query, [](Node *node, int) { return plan::names_current_role(node); });
}

void note_partitions(Compiled &compiled) {
    const plan::Circuit &circuit = compiled.circuit();
    compiled.partitions = partitions_of(circuit, 0);
    compiled.partitions_digest = digest_of(compiled.partitions);
    pg::Vector<uint64> slots;
    for (const Partition &partition : compiled.partitions)
        if (std::optional<feed::Source> source = feed::find_source(partition.table);
            source && source->method == feed::Method::Wal && slots.intern(source->proof) == compiled.decoded.size())
            compiled.decoded.push_back(partition.table);
    for (Oid relation : circuit.relations)
        if (std::ranges::any_of(circuit.sources,
                                [&](const plan::Source &source) { return source.table == relation; }) ||
            std::ranges::none_of(circuit.sources, [&](const plan::Source &source) {
                return std::ranges::binary_search(source.tables, relation);
            }))
            compiled.main_relations.push_back(relation);
}

/// Callers may still hold evicted entries, so their memory waits here. It goes with the transaction at the latest.
MemoryContext evicted = nullptr;

void evict_stale() {
    if (evicted == nullptr) {
        static MemoryContextCallback forget = {[](void *) { evicted = nullptr; }};
        evicted = pg::make_context("trickle evicted plans", TopTransactionContext);
        MemoryContextRegisterResetCallback(evicted, &forget);
    }
    HASH_SEQ_STATUS scan;
    hash_seq_init(&scan, cache);
    while (auto *entry = static_cast<Entry *>(hash_seq_search(&scan)))
        if (!entry->compiled->is_current) {
            MemoryContextSetParent(entry->compiled->program.context, evicted);
            hash_search(cache, &entry->table, HASH_REMOVE, nullptr);
        }
}

/// The server tells no cache of ALTER ROLE ... SET, so this is worked out at each use.
uint64 custom_login_settings(Oid table) {
    uint64 digest = 0;
    for (const char *setting : pg::login_settings(pg::owner_of(table)))
        if (pg::is_custom_setting(pnstrdup(setting, strcspn(setting, "="))) || plan::is_extension_setting(setting))
            digest = core::hash_bytes(setting, digest);
    return digest;
}

uint64 fingerprint_of(const Compiled &compiled, plan::Views views) {
    const plan::Circuit &circuit = compiled.circuit();
    core::Digest meaning;
    meaning.add(plan::fingerprint(circuit, views));
    // A table that rests on nothing more has the fingerprint that 0.1.0 stored for it.
    if (compiled.foundations.digest != 0)
        meaning.add(compiled.foundations.digest);
    if (compiled.foundations.reads_settings)
        meaning.add(*compiled.login_settings);
    meaning.add(pg::owner_of(compiled.definition.table));
    meaning.add(guard_stamp(compiled.definition.table));
    meaning.add(circuit.key && circuit.key->is_primary);
    for (int column : locating_columns(circuit))
        meaning.add(column);
    // ALTER TABLE can change the stream table's own rows, and fires no trigger for them.
    Relation own = table_open(compiled.definition.table, NoLock);
    for (Form_pg_attribute column : pg::live_columns(own)) {
        meaning.add(column->attnum);
        meaning.add(column->atttypmod);
    }
    table_close(own, NoLock);
    return meaning.value();
}

/// 0.1.0 stored one that names the views, which stands for as long as it is right.
uint64 fingerprint_of(const Compiled &compiled) {
    uint64 stored = get_state(compiled.definition.table).fingerprint,
           own = fingerprint_of(compiled, plan::Views::ByQuery);
    return stored != 0 && stored != own && stored == fingerprint_of(compiled, plan::Views::ByIdentity) ? stored : own;
}

pg::Vector<engine::Locator> locate_storage(const Compiled &compiled) {
    const plan::Circuit &circuit = compiled.circuit();
    Oid table = compiled.definition.table;
    pg::Vector<Arrangement> arrangements = arrangements_of(table);
    if ((arrangements.size() != circuit.stages.size() && !compiled.is_bypassed) ||
        !engine::has_columns(table, circuit.root().columns.span()))
        return {};
    pg::Vector<engine::Locator> storage;
    for (const plan::Stage *stage : circuit.stages) {
        if (compiled.is_bypassed && stage != &circuit.root())
            continue;
        std::optional<engine::Locator> locator =
            stage == &circuit.root() ? engine::find_locator(table, locating_columns(circuit))
                                     : engine::locate_arrangement(*stage, arrangements[stage->number].relation);
        if (!locator)
            return {};
        storage.push_back(*locator);
    }
    return storage;
}

/// Their digests also cover who evaluates them, and under what settings.
pg::Vector<plan::Shareable> shareable_stages(const Compiled &compiled, const plan::Circuit &circuit) {
    // Writers would queue for one another's tables, and each rollup has keys of its own.
    if (compiled.definition.mode == RefreshMode::Immediate || compiled.horizon || !compiled.upstream.empty())
        return {};
    core::Digest context;
    context.add(pg::owner_of(compiled.definition.table));
    context.add(compiled.foundations.digest);
    context.add(compiled.login_settings.value_or(0));
    context.add(compiled.definition.mode == RefreshMode::Differential);
    for (const pg::Vector<const char *> &settings : {compiled.definition.settings, circuit.settings})
        for (const char *setting : settings)
            context.add(setting);
    pg::Vector<plan::Shareable> stages = plan::shareable_stages(circuit);
    for (plan::Shareable &stage : stages)
        stage.digest = core::hash_bytes(core::bytes_of(stage.digest), context.value());
    return stages;
}

plan::Circuit untuned_circuit(const Compiled &compiled) {
    if (compiled.subscriber == nullptr)
        return circuit_for(compiled.definition, stored_query(compiled.definition.table),
                           compiled.horizon ? &compiled.confinement : nullptr);
    plan::Circuit whole =
        circuit_for(compiled.subscriber->definition, stored_query(compiled.subscriber->definition.table));
    for (const plan::Shareable &shareable : shareable_stages(*compiled.subscriber, whole))
        if (shareable.digest == compiled.shareable[0])
            return plan::circuit_of(whole, *shareable.stage);
    pg::snapshot_too_old("A function or a type was changed while the query was being planned.");
}

/// Puts in the place of each stage the arrangement that `find(shareable)` gives for it, if any.
template <class Find>
pg::Vector<Compiled *> read_shared(const Compiled &compiled, plan::Circuit &circuit, Find find) {
    pg::Vector<Compiled *> shared;
    for (const plan::Shareable &shareable :
         compiled.subscriber ? pg::Vector<plan::Shareable>() : shareable_stages(compiled, circuit)) {
        if (std::ranges::count(circuit.stages, shareable.stage) == 0)
            continue;
        // A query can have the same stage twice.
        Compiled **same =
            std::ranges::find(shared, shareable.digest, [](Compiled *each) { return each->shareable[0]; });
        Oid arrangement = same != shared.end() ? (*same)->definition.table : find(shareable);
        if (!OidIsValid(arrangement))
            continue;
        if (same == shared.end())
            shared.push_back(plan_shared(compiled, arrangement, shareable.digest));
        plan::read_instead(circuit, *shareable.stage, arrangement);
    }
    return shared;
}

void find_shared(Compiled &compiled) {
    for (const plan::Shareable &shareable : shareable_stages(compiled, compiled.circuit()))
        compiled.shareable.intern(shareable.digest);
    if (compiled.shareable.empty())
        return;
    compiled.shared = read_shared(compiled, compiled.program.circuit, [&](const plan::Shareable &shareable) {
        pg::Vector<Oid> arrangements = shared_arrangements(shareable.digest);
        for (Oid arrangement : arrangements)
            if (feed::find_subscription(compiled.definition.table, arrangement))
                return arrangement;
        compiled.joinable.append(arrangements);
        return InvalidOid;
    });
}

/// Makes the untuned circuit into the one that is stored, and finds where.
void fit_to_storage(Compiled &compiled) {
    Oid table = compiled.definition.table;
    engine::Program &program = compiled.program;
    program.context = CurrentMemoryContext;
    plan::Tuning tuning = get_state(table).tuning;
    plan::tune(program.circuit, tuning, nullptr);
    program.target = make_target(compiled);
    if (!program.target)
        plan::merge_last_fold(program.circuit);
    compiled.fingerprint = fingerprint_of(compiled);
    compiled.own_file = files_of(table);
    note_partitions(compiled);
    pg::Vector<Arrangement> arrangements = arrangements_of(table);
    compiled.is_bypassed = program.circuit.root().kind != plan::Stage::Kind::Recompute && arrangements.size() == 1 &&
                           strcmp(arrangements[0].kind, "recompute") == 0;
    program.circuit.may_read_clock_words = compiled.is_bypassed && plan::checks_input(program.circuit.rewritten);
    if (compiled.is_bypassed)
        program.circuit.query = compiled.query_as_written();
    program.storage = locate_storage(compiled);
    for (int i = 0; i < program.circuit.stages.size(); i++)
        program.plans.push_back({});
    for (int i = 0; i < program.circuit.sources.size(); i++)
        program.prefilters.push_back({});
}

void plan_table(Compiled &compiled) {
    const Definition &definition = compiled.definition;
    for (const char *setting : definition.settings)
        if (!strchr(setting, '='))
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                    errmsg("stream table \"%s\" lacks its value of the setting \"%s\"", get_rel_name(definition.table),
                           setting),
                    errdetail("It was dumped by a role that may not know that value."),
                    errhint("SET it, and give the table its query again with trickle.alter_stream_table()."));
    engine::Program &program = compiled.program;
    if (definition.frozen && !definition.is_set_aside) {
        compiled.horizon = pg::make<Horizon>(
            parse_horizon(definition.frozen, NamedColumns::of(definition.table, stored_query(definition.table))));
        compiled.confinement = {compiled.horizon->key,
                                {get_rollup(definition.table).state_from.in(compiled.horizon->scale())}};
    }
    program.circuit = untuned_circuit(compiled);
    compiled.untuned_fingerprint = plan::fingerprint(program.circuit);
    for (Oid relation : program.circuit.relations)
        if (find_definition(relation))
            compiled.upstream.push_back(relation);
    compiled.foundations = plan::foundations_of(program.circuit.query);
    List *columns = NIL;
    for (pg::ColumnType column : program.circuit.root().columns)
        columns = lappend(columns, column.null());
    compiled.collation_versions =
        plan::collation_versions(columns, {}) << 32 |
        static_cast<uint32>(plan::collation_versions(program.circuit.query, compiled.foundations));
    if (compiled.foundations.reads_settings || !program.circuit.settings.empty() ||
        !plan::custom_settings_in(plan::expand_views(stored_query(definition.table))).empty())
        compiled.login_settings = custom_login_settings(definition.table);
    if (definition.mode == RefreshMode::Immediate) {
        compiled.written_through = written_through(program.circuit);
        compiled.uses_definitions = !compiled.foundations.functions.empty() || compiled.foundations.digest != 0 ||
                                    std::ranges::any_of(plan::types_in(program.circuit.query), type_is_enum);
    }
    note_dependencies(compiled);
    find_shared(compiled);
    if (definition.mode != RefreshMode::Immediate && compiled.shared.empty() && !compiled.horizon)
        compiled.routes = routes_of(program.circuit);
    fit_to_storage(compiled);
}

} // namespace

plan::Circuit circuit_for(const Definition &definition, const Query *query, const plan::Confinement *confinement) {
    plan::Circuit circuit =
        plan::plan_circuit(query, definition.mode == RefreshMode::Full ? "refresh mode FULL" : nullptr,
                           definition.settings_and_defaults().span(), confinement);
    choose_key(definition, circuit, confinement);
    return circuit;
}

bool is_planned_alike(const Compiled &old, const Compiled &next) {
    auto footing = [](const Compiled &each) {
        return std::tie(each.foundations.digest, each.login_settings, each.collation_versions, each.partitions_digest);
    };
    return footing(old) == footing(next) && plan::fingerprint(untuned_circuit(old)) == old.untuned_fingerprint;
}

Compiled *plan_shared(const Compiled &subscriber, Oid arrangement, uint64 digest) {
    LockRelationOid(arrangement, AccessShareLock);
    auto *shared = pg::make<Compiled>(subscriber.definition);
    shared->definition.table = arrangement;
    shared->definition.key = {};
    shared->subscriber = &subscriber;
    shared->shareable = {digest};
    shared->foundations = subscriber.foundations;
    shared->login_settings = subscriber.login_settings;
    shared->program.circuit = untuned_circuit(*shared);
    shared->untuned_fingerprint = plan::fingerprint(shared->circuit());
    fit_to_storage(*shared);
    shared->is_current = true;
    return shared;
}

Query *Compiled::query_as_written() const {
    return horizon ? plan::filter_whole(circuit().undivided, confinement.key, confinement.range) : circuit().query;
}

bool Compiled::follows_one_table() const {
    return upstream.size() == 1 && circuit().sources.size() == 1 && !circuit().is_polled() && !horizon &&
           !circuit().sources[0].with_children;
}

const char *Compiled::reason_to_reinitialize(const State &state) const {
    Partitions before = has_partitions_of(state) ? partitions : stored_partitions(state);
    auto has_lapsed = [&](const Partition &partition) {
        const Partition *old = has_partitions_of(state) ? &partition : find_partition(before, partition);
        return old && (partition.capture == 0 || partition.capture != old->capture);
    };
    return state.is_restored                  ? "it was restored from a dump"
           : !state.data_snapshot             ? "first fill"
           : state.fingerprint != fingerprint ? "its columns, or something that the query depends on, have changed"
           : state.collation_versions.value_or(collation_versions) != collation_versions
               ? "a collation has another version"
           : std::ranges::any_of(partitions, has_lapsed) ? "the capture of a source was interrupted"
           : has_left_changes_behind(state)
               ? "the database was upgraded, or was copied or promoted without the changes to a source"
           : program.storage.empty() ? "an index or a table that holds its state is missing"
                                     : nullptr;
}

bool Compiled::may_be_out_of_order(const State &state) const {
    return state.collation_versions.value_or(collation_versions) >> 32 != collation_versions >> 32;
}

bool Compiled::has_new_partitions(const State &state) const {
    if (has_partitions_of(state))
        return false;
    Partitions before = stored_partitions(state);
    return std::ranges::any_of(partitions,
                               [&](const Partition &partition) { return !find_partition(before, partition); });
}

bool Compiled::is_as_last_refreshed(const State &state) const {
    return !reason_to_reinitialize(state) && own_file == state.own_file &&
           (has_partitions_of(state) || std::ranges::equal(partitions, stored_partitions(state)));
}

void Compiled::lock_partitions(const State *state) const {
    const core::Frontier *since = state && state->cursor && has_partitions_of(*state) ? &*state->cursor : nullptr;
    for (const Partition &partition : main_relations.size() < circuit().relations.size() ? partitions : Partitions())
        if (!since || !feed::is_quiet_since(partition.table, *since) ||
            !feed::is_unaltered_since(partition.table, *since))
            LockRelationOid(partition.table, AccessShareLock);
}

bool Compiled::is_as_planned(const State &state) const {
    auto is_unaltered = [&](Oid relation) { return feed::is_unaltered_since(relation, *state.cursor); };
    if (std::ranges::none_of(circuit().sources, &plan::Source::with_children) ||
        (is_current && state.cursor && has_partitions_of(state) &&
         std::ranges::all_of(circuit().relations, is_unaltered)))
        return true;
    // A plan may have locked a partition only after the snapshot, and a TRUNCATE shows in any snapshot.
    return has_same_tables(circuit()) && std::ranges::all_of(partitions, [](const Partition &partition) {
               HeapTuple row = SearchSysCacheCopy1(RELOID, partition.table);
               return row && pg::form_of<FormData_pg_class>(row).relfilenode == partition.file;
           });
}

const Compiled *find_compiled(Oid table) {
    auto *entry = static_cast<Entry *>(cache ? hash_search(cache, &table, HASH_FIND, nullptr) : nullptr);
    return entry && entry->compiled->is_current ? entry->compiled : nullptr;
}

void drop_idle_plans() {
    constexpr int many = 100;
    if (cache == nullptr || hash_get_num_entries(cache) < many)
        return;
    TimestampTz long_ago = GetCurrentTimestamp() - 10 * USECS_PER_MINUTE;
    invalidate_if([&](const Compiled &compiled) { return compiled.worked_at < long_ago; });
    evict_stale();
}

Compiled &compile(Oid table) {
    for (;;) {
        Compiled &compiled = compile_lazily(table);
        // One that has just been planned has locked them all.
        if (!compiled.is_current)
            return compiled;
        compiled.lock_partitions(nullptr);
        if (compiled.is_current)
            return compiled;
    }
}

Compiled &compile_lazily(Oid table) {
    if (cache == nullptr)
        create_cache();
    LockRelationOid(table, AccessShareLock);
    auto *entry = static_cast<Entry *>(hash_search(cache, &table, HASH_FIND, nullptr));
    if (entry && entry->compiled->login_settings && entry->compiled->login_settings != custom_login_settings(table))
        entry->compiled->is_current = false;
    if (entry && entry->compiled->is_current) {
        // Taking a lock lets in the invalidations of whoever held it.
        for (Oid relation : entry->compiled->main_relations)
            LockRelationOid(relation, AccessShareLock);
        for (const engine::Locator &stored : entry->compiled->program.storage)
            LockRelationOid(stored.table, AccessShareLock);
        if (entry->compiled->is_current)
            return *entry->compiled;
    }

    evict_stale();
    uint64 invalidations_before = invalidations;
    MemoryContext context = pg::make_context("trickle stream table", CurTransactionContext);
    Compiled *compiled = pg::in_context(context, [&] {
        auto *planned = pg::make<Compiled>(get_definition(table));
        // Even looking at a table can call users' functions, as the server simplifies the expressions that it reads.
        // The active snapshot decides whether a partition that is being detached still counts, and may be old.
        pg::push_statement_snapshot();
        run_as_table(planned->definition, [&] { plan_table(*planned); });
        PopActiveSnapshot();
        return planned;
    });
    static_cast<Entry *>(hash_search(cache, &table, HASH_ENTER, nullptr))->compiled = compiled;
    MemoryContextSetParent(context, CacheMemoryContext);
    compiled->is_current = invalidations == invalidations_before;
    return *compiled;
}

bool retune(Compiled &compiled, plan::Tuning &tuning, const plan::Workload *workload) {
    if (!compiled.circuit().is_tuned && compiled.shared.empty() &&
        (!workload || (!plan::may_be_tuned(compiled.circuit()) && !may_share(compiled))))
        return false;
    plan::Tuning chosen = {nullptr, tuning.costly_tables.copy()};
    MemoryContext context = pg::make_context("trickle tuned circuit");
    plan::Circuit circuit = pg::in_context(context, [&] { return untuned_circuit(compiled); });
    // A function may have been replaced since the table was planned.
    bool is_same_query = plan::fingerprint(circuit) == compiled.untuned_fingerprint;
    int own_sources = circuit.sources.size();
    pg::Vector<Compiled *> shared;
    if (is_same_query)
        pg::in_context(context, [&] {
            for (int i = 0; i < own_sources; i++)
                circuit.sources[i].tables = compiled.circuit().sources[i].tables;
            if (workload)
                shared = read_shared(compiled, circuit, [&](const plan::Shareable &shareable) {
                    return share(compiled, circuit, shareable);
                });
            plan::tune(circuit, chosen, workload);
            if (!compiled.program.target)
                plan::merge_last_fold(circuit);
        });
    auto relation = [](const Compiled *each) { return each->definition.table; };
    if (!is_same_query || (bms_equal(chosen.choices, tuning.choices) &&
                           std::ranges::equal(shared, compiled.shared, {}, relation, relation))) {
        MemoryContextDelete(context);
        return false;
    }
    Partitions partitions = compiled.partitions.copy();
    partitions.keep_if([&](const Partition &partition) { return partition.source < own_sources; });
    partitions.append(partitions_of(circuit, own_sources));
    MemoryContextSetParent(context, compiled.program.context);
    tuning = chosen;
    compiled.is_current = compiled.has_tidied = false;
    compiled.program = {.circuit = circuit, .context = compiled.program.context, .target = compiled.program.target};
    compiled.shared = shared;
    compiled.routes = shared.empty() ? compiled.routes : pg::Vector<feed::Route>();
    compiled.partitions = pg::in_context(context, [&] { return partitions.copy(); });
    compiled.partitions_digest = digest_of(partitions);
    compiled.fingerprint = fingerprint_of(compiled);
    return true;
}

void free_evicted_plans() {
    if (evicted)
        MemoryContextDelete(evicted);
}

void hide_session(const Compiled &compiled) {
    if (!compiled.rests_only_on_relations)
        std::ranges::for_each(compiled.main_relations, pg::guard_policies_of);
    for (const char *setting : compiled.circuit().settings)
        pg::set_locally(pnstrdup(setting, strcspn(setting, "=")), strchr(setting, '=') + 1);
    if (compiled.foundations.reads_settings || (compiled.circuit().recompute_stage() && compiled.circuit().is_polled()))
        pg::set_custom_settings_locally(compiled.definition.settings_and_defaults().span());
}

} // namespace trickle::table
