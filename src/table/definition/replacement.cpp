#include "table/definition/replacement.hpp"

#include "engine/storage/arrangement.hpp"
#include "feed/capture/pending.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/files.hpp"
#include "pg/session/progress.hpp"
#include "table/immediate/immediate.hpp"
#include "table/refresh/refresh.hpp"
#include "table/refresh/shared.hpp"
#include "table/refresh/storage.hpp"

extern "C" {
#include "access/reloptions.h"
#include "catalog/pg_publication.h"
#include "commands/tablecmds.h"
#include "commands/tablespace.h"
}

namespace trickle::table {

namespace {

FormData_pg_index index_form(Oid index) {
    return pg::form_of<FormData_pg_index>(SearchSysCacheCopy1(INDEXRELID, index));
}

pg::NullableValue storage_options(Oid relation) {
    bool is_null;
    Datum options = SysCacheGetAttr(RELOID, SearchSysCacheCopy1(RELOID, relation), Anum_pg_class_reloptions, &is_null);
    return is_null ? pg::NullableValue() : options;
}

/// Those that bear on which rows are stored, and how.
void copy_settings(Oid table, Oid twin) {
    const Bitmapset *own_key = find_state(table).value_or(State{}).own_key_columns;
    Bitmapset *all = nullptr;
    for (Form_pg_attribute column : pg::live_columns(table)) {
        const char *name = NameStr(column->attname);
        all = bms_add_member(all, column->attnum);
        if (column->attnotnull && get_attnum(twin, name) > 0 && !bms_is_member(column->attnum, own_key))
            pg::run_sql("ALTER TABLE %s ALTER %s SET NOT NULL", pg::qualified_name(twin), quote_identifier(name));
    }
    run_where_possible(column_settings(table, twin, all));
    auto toast_of = [](Oid of) { return pg::class_of(of, nullptr)->reltoastrelid; };
    if (OidIsValid(toast_of(table)) && OidIsValid(toast_of(twin)))
        pg::set_catalog_column(RelationRelationId, RELOID, toast_of(twin), Anum_pg_class_reloptions,
                               storage_options(toast_of(table)));
}

/// An empty table that stores rows just as `table` will, once it has these columns.
Oid create_twin(Oid table, const pg::Vector<ColumnDef *> &columns) {
    auto dropped_name = [](int index) { return psprintf("trickle_dropped_%d", index); };
    List *all = NIL;
    for (int i = 0; i < columns.size(); i++)
        all = lappend(all, columns[i] ? columns[i] : pg::column_definition(dropped_name(i), {INT4OID}));
    Oid schema = get_rel_namespace(table);
    RangeVar *name = makeRangeVar(get_namespace_name(schema),
                                  ChooseRelationName(get_rel_name(table), nullptr, "new", schema, false), -1);
    pg::set_locally("default_tablespace", "");
    Oid twin = pg::create_table(name, all, GetUserId(), untransformRelOptions(storage_options(table).value_or(0)));
    CommandCounterIncrement();
    if (Oid tablespace = get_rel_tablespace(table); OidIsValid(tablespace))
        pg::run_as_extension_owner([&] {
            pg::run_sql("ALTER TABLE %s SET TABLESPACE %s", pg::qualified_name(twin),
                        quote_identifier(get_tablespace_name(tablespace)));
        });
    for (int i = 0; i < columns.size(); i++)
        if (columns[i] == nullptr)
            pg::run_sql("ALTER TABLE %s DROP %s", pg::qualified_name(twin), dropped_name(i));
    copy_settings(table, twin);
    // As for the server's own rewrites, this keeps its rows from logical decoding.
    pg::set_catalog_column(RelationRelationId, RELOID, twin, Anum_pg_class_relrewrite, ObjectIdGetDatum(table));
    return twin;
}

/// The twin has a key of its own. An index on a column that goes, goes too.
void copy_users_indexes(Oid table, Oid twin) {
    bool has_own_key = !bms_is_empty(get_state(table).own_key_columns);
    for (Oid index : pg::indexes_of(table))
        if (!engine::hash_indexes(table).contains(index) && !(has_own_key && index_form(index).indisprimary))
            if (ErrorData *error = pg::attempt([&] { pg::copy_index(index, twin); });
                error && error->sqlerrcode != ERRCODE_UNDEFINED_COLUMN)
                ReThrowError(error);
}

void move_subscriptions(Oid from, Oid to) {
    stop_sharing(to);
    for (feed::Subscription subscription : feed::subscriptions_of(from)) {
        feed::remove_subscription(from, subscription.source);
        subscription.consumer = to;
        feed::store_subscription(subscription);
    }
}

int64 row_count(Oid table) {
    pg::Vector<Arrangement> arrangements = arrangements_of(table);
    return arrangements.empty() ? 0 : arrangements.back().rows;
}

} // namespace

bool can_be_replaced(Oid table) {
    Relation relation = table_open(table, AccessShareLock);
    int guards = relation->rd_rel->relkind == RELKIND_MATVIEW ? 0 : 1;
    bool is_plain = (relation->trigdesc ? relation->trigdesc->numtriggers : 0) == guards &&
                    relation->rd_rel->relchecks == 0 && relation->rd_refcnt == 1 && RelationIsPermanent(relation);
    table_close(relation, NoLock);
    Oid schema = get_rel_namespace(table);
    return is_plain && immediate_readers(table).empty() && pg::may_create_in(schema, pg::owner_of(table)) &&
           GetRelationPublications(table) == NIL && GetSchemaPublications(schema) == NIL &&
           GetAllTablesPublications() == NIL && std::ranges::all_of(pg::indexes_of(table), [](Oid index) {
               return index_form(index).indisvalid && !index_form(index).indisexclusion;
           });
}

Replacement::Replacement(const Definition &definition, const Query *query, Naming naming)
    : table_(definition.table), is_maintained_(definition.is_maintained()) {
    run_as_table(definition, [&] { built_ = create_twin(table_, fitted_columns(table_, query, naming)); });
    Definition own = definition.suspended();
    own.table = built_;
    own.notify_channel = nullptr;
    own.is_external = false;
    follow_query(own, query);
    establish(own, true, "first fill");
    pg::begin_progress(pg::Progress::Work::Refresh, table_);
    run_as_table(definition, [&] { copy_users_indexes(table_, built_); });
    pg::wait_point("replacement_built");
}

pg::Vector<pg::RelationLock> Replacement::locks() const {
    pg::Vector<pg::RelationLock> locks = {{table_, AccessExclusiveLock}};
    for (Oid relation : is_maintained_ ? compile(built_).written_through : pg::Vector<Oid>())
        locks.push_back({relation, ShareRowExclusiveLock});
    return locks;
}

void Replacement::clear_table() const {
    lock_table(table_);
    LockRelationOid(table_, AccessExclusiveLock);
    if (!can_be_replaced(table_))
        ereport(
            ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
            errmsg("\"%s\" has got a publication or a dependant while its new rows were built", get_rel_name(table_)),
            errhint("Try again."));
    pg::give_empty_files(table_);
}

/// Some DDL needs no lock that ours conflict with.
bool Replacement::suits(const Compiled &compiled) const {
    const Compiled &built = compile(built_);
    auto footing = [](const Compiled &each) {
        return std::tie(each.untuned_fingerprint, each.foundations.digest, each.login_settings, each.partitions_digest);
    };
    return built.is_as_last_refreshed(get_state(built_)) && footing(built) == footing(compiled);
}

void Replacement::take_over(const char *reason) const {
    State built = get_state(built_), state = get_state(table_);
    drop_old_key(compile(table_), state);
    add_key(compile(table_), state);
    state.tuning = built.tuning;
    state.reviewed_sources = built.reviewed_sources;
    store_state(state);
    move_subscriptions(built_, table_);
    CacheInvalidateRelcacheByRelid(table_);
    CommandCounterIncrement();
    bool is_sound = suits(compile(table_));

    Finished refresh = {.outcome = {.action = Action::Reinitialize,
                                    .reason = reason,
                                    .rows = {row_count(built_), row_count(table_)},
                                    .started_at = started_at_},
                        .frontier = *built.cursor,
                        .data_snapshot = *built.data_snapshot};
    move_arrangements(built_, table_);
    forget(built_);
    pg::take_files(table_, built_);
    feed::mark(table_, feed::Mark::RowsChanged);
    offer_stages(compile(table_));
    finalize(compile(table_), state, refresh, Initiator::Manual);
    if (!is_sound || is_maintained_) {
        Request request{table_, Upstream::Joined, Initiator::Writer};
        if (!is_sound)
            request.demand = {Action::Reinitialize, "something that the query depends on was changed during its fill"};
        table::refresh(request);
    }
}

} // namespace trickle::table
