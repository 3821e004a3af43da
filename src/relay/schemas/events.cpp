// Following DDL on streams and their tables. That leaves marks in the feed, from which the relay
// learns when a table changed, and whether its rows did.
#include "feed/capture/pending.hpp"
#include "feed/capture/remains.hpp"
#include "pg/ddl/events.hpp"
#include "pg/fence.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/session/locks.hpp"
#include "pg/values/types.hpp"
#include "relay/schemas/transition.hpp"
#include "relay/streams/capture.hpp"
#include "relay/streams/definition.hpp"
#include "relay/streams/lifecycle.hpp"
#include "feed/capture/setup.hpp"
#include "relay/groups/backlog.hpp"
#include "relay/streams/columns.hpp"
#include "relay/groups/selection.hpp"
#include "relay/log/worker.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "commands/event_trigger.h"
#include "parser/parse_type.h"
}

namespace trickle::relay {

using feed::Mark;

namespace {

constexpr const char *altered_relations =
    "SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass";

constexpr const char *dropped_relations = "SELECT DISTINCT objid FROM pg_event_trigger_dropped_objects() "
                                          "WHERE object_type IN ('table', 'table column', 'view') AND NOT is_temporary";

bool is_in_streams_schema(Oid relation) {
    return get_rel_namespace(relation) == get_namespace_oid(streams_schema, false);
}

pg::Vector<Oid> family_of(Oid relation) {
    return pg::oids(find_all_inheritors(relation, NoLock, nullptr));
}

/// For a table that has joined or left a stream. Unless the command has kept out its writers, it may have rows.
void mark_move(Oid leaf) {
    bool is_empty = false;
    if (CheckRelationOidLockedByMe(leaf, ShareRowExclusiveLock, true)) {
        Relation table = table_open(leaf, NoLock);
        is_empty = RelationGetNumberOfBlocks(table) == 0;
        table_close(table, NoLock);
    }
    feed::mark(leaf, is_empty ? Mark::MovedEmpty : Mark::Altered);
}

/// At once, so that no change to a new partition goes by before the relay looks.
void follow_tables(const Stream &stream) {
    Shape shape = present_shape(stream);
    pg::Vector<Oid> leaves = shape.leaves();
    if (std::ranges::any_of(leaves, [&](Oid leaf) { return !feed::find_subscription(stream.view, leaf); })) {
        pg::lock(pg::Lock::Retain, stream.view, ShareLock);
        for (Oid leaf : find_stream(stream.view) ? subscribe_to_new(stream.view, shape) : pg::Vector<Oid>())
            mark_move(leaf);
    }
    for (const feed::Subscription &old : feed::subscriptions_of(stream.view))
        if (!std::ranges::binary_search(leaves, old.source) && pg::exists(old.source) &&
            CheckRelationOidLockedByMe(old.source, ShareUpdateExclusiveLock, true))
            mark_move(old.source);
}

void follow_streams(const pg::Vector<Oid> &relations, bool changes_families) {
    pg::Vector<Oid> related = relations.copy();
    for (Oid relation : relations) {
        related.append(pg::ancestors_of(relation));
        related.append(changes_families ? pg::Vector<Oid>() : family_of(relation));
    }
    for (const Stream &stream : all_streams()) {
        if (stream.restored_tables ||
            (!stream.publication && std::ranges::find_first_of(stream.tables, related) == stream.tables.end()))
            continue;
        // The command is not the stream's to refuse. The relay meets the same error, and shows it.
        pg::attempt([&] { record_alterations(stream, related); });
        if (stream.publication || changes_families)
            pg::attempt([&] { follow_tables(stream); });
        pg::attempt([&] { widen_capture(stream); });
    }
}

/// For a table whose rows are the same, but have other values in these columns.
void mark_values(Oid leaf, const pg::Vector<std::string_view> &columns) {
    if (!feed::find_source(leaf).value_or(feed::Source{}).is_ordered)
        return;
    pg::Vector<Oid> family = pg::ancestors_of(leaf);
    family.push_back(leaf);
    ErrorData *error = pg::attempt([&] {
        for (const feed::Subscription &subscription : feed::subscriptions_to(leaf))
            if (std::optional<Stream> stream = find_stream(subscription.consumer))
                record_alterations(*stream, family, columns);
    });
    feed::mark(leaf, error ? Mark::RowsChanged : Mark::ValuesChanged);
}

/// Whether it makes a column an integer or text by a plain cast. If that changes a value, the old type shows it.
bool is_plain_widening(Oid table, const AlterTableCmd *command) {
    if (command->subtype != AT_AlterColumnType)
        return false;
    Oid type = get_atttype(table, get_attnum(table, command->name));
    Node *value = castNode(ColumnDef, command->def)->raw_default;
    if (value && IsA(value, TypeCast) && LookupTypeNameOid(nullptr, castNode(TypeCast, value)->typeName, true) == type)
        value = castNode(TypeCast, value)->arg;
    return (type == INT4OID || type == INT8OID || type == TEXTOID) &&
           (!value || (IsA(value, ColumnRef) &&
                       equal(castNode(ColumnRef, value)->fields, list_make1(makeString(command->name)))));
}

/// Unless the table is rewritten, only a new column can have other values.
pg::Vector<std::string_view> columns_filled_by(Oid table, Node *statement, bool is_rewritten) {
    pg::Vector<std::string_view> names;
    for (const AlterTableCmd *command : pg::each<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds))
        if (command->subtype == AT_AddColumn)
            names.push_back(castNode(ColumnDef, command->def)->colname);
        else if (is_rewritten && command->name && !is_plain_widening(table, command))
            names.push_back(command->name);
    return names;
}

/// For a command after which the stored values of a type read differently.
void follow_type(Oid type) {
    pg::Vector<Oid> leaves;
    for (const Stream &stream : all_streams())
        pg::attempt_on_data([&] {
            for (const Table &table : present_shape(stream).tables)
                if (std::ranges::any_of(table.columns,
                                        [&](const Column &column) { return pg::contains_type(column.type, type); }))
                    leaves.append(Shape{{table}}.leaves());
        });
    leaves.sort_distinct();
    // A writer that is under way has captured values as they were, and has to come before the mark.
    pg::Vector<pg::RelationLock> locks;
    for (Oid leaf : leaves)
        locks.push_back(feed::find_source(leaf).value_or(feed::Source{}).method == feed::Method::Refresh
                            ? pg::RelationLock{leaf, ExclusiveLock, pg::Lock::Refresh}
                            : pg::RelationLock{leaf, ShareRowExclusiveLock, std::nullopt});
    pg::lock_together(locks.span());
    for (Oid leaf : leaves) {
        pg::Vector<std::string_view> names;
        for (Form_pg_attribute column : pg::live_columns(leaf))
            if (pg::contains_type(column->atttypid, type))
                names.push_back(NameStr(column->attname));
        mark_values(leaf, names);
    }
}

/// A group that selects rows by a key with this label goes on getting them.
void follow_label(Oid type, const AlterEnumStmt *rename) {
    follow_type(type);
    for (const Group &group : all_groups())
        if (group.options.has("keys")) {
            Selection selection = Selection::load(lock_group(group).id, nullptr);
            selection.add_renamed_keys(type, rename->oldVal, rename->newVal);
            selection.store(group.id);
        }
}

/// Whether this transaction has given the table a column whose value the rows that it had show without storing it.
bool has_new_default(Oid table, Node *statement) {
    return std::ranges::any_of(
        pg::each<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds), [&](const AlterTableCmd *command) {
            HeapTuple column = command->subtype == AT_AddColumn
                                   ? SearchSysCacheCopyAttName(table, castNode(ColumnDef, command->def)->colname)
                                   : nullptr;
            return column && pg::form_of<FormData_pg_attribute>(column).atthasmissing &&
                   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetRawXmin(column->t_data));
        });
}

/// Not a private one: a buffer is made in the middle of subscribing, which following it would start again.
bool may_be_streamed(Oid relation) {
    char kind = get_rel_relkind(relation);
    return (kind == RELKIND_RELATION || kind == RELKIND_PARTITIONED_TABLE || kind == RELKIND_FOREIGN_TABLE) &&
           get_rel_persistence(relation) != RELPERSISTENCE_TEMP &&
           get_rel_namespace(relation) != pg::store_schema_oid();
}

void follow_view(Oid view) {
    if (is_in_streams_schema(view))
        adopt_view(view);
    else if (find_stream(view))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot move stream \"%s\" to another schema", get_rel_name(view)),
                errhint("A stream's view stays in %s.", streams_schema));
}

void follow_ddl(Node *statement) {
    // Our own views are made in such an operation.
    if (IsA(statement, ViewStmt) ? InSecurityRestrictedOperation() : all_streams().empty())
        return;
    if (IsA(statement, AlterEnumStmt) && castNode(AlterEnumStmt, statement)->oldVal)
        for (Oid type : pg::relations_from("SELECT objid FROM pg_event_trigger_ddl_commands()"))
            follow_label(type, castNode(AlterEnumStmt, statement));
    pg::Vector<Oid> tables;
    for (Oid relation : pg::relations_from(altered_relations))
        if (char kind = get_rel_relkind(relation); kind == RELKIND_VIEW)
            follow_view(relation);
        else if (kind == RELKIND_COMPOSITE_TYPE)
            follow_type(get_rel_type_id(relation));
        else if (may_be_streamed(relation))
            tables.push_back(relation);
    if (tables.empty() && !IsA(statement, AlterPublicationStmt) && !IsA(statement, CreatePublicationStmt))
        return;

    bool changes_families = pg::changes_families(statement);
    pg::Vector<Oid> concerned = pg::disinherited_parents(statement);
    concerned.append(tables);
    follow_streams(concerned, changes_families);
    for (Oid table : tables)
        for (Oid member : family_of(table))
            if (IsA(statement, AlterTableStmt) && has_new_default(member, statement))
                mark_values(member, columns_filled_by(member, statement, false));
            else if (!changes_families || CheckRelationOidLockedByMe(member, AccessExclusiveLock, false))
                feed::mark(member, Mark::Altered);
}

void follow_rewrite(Node *statement) {
    Oid table = DatumGetObjectId(OidFunctionCall0(F_PG_EVENT_TRIGGER_TABLE_REWRITE_OID));
    int reasons = DatumGetInt32(OidFunctionCall0(F_PG_EVENT_TRIGGER_TABLE_REWRITE_REASON));
    bool fills_columns = reasons & (AT_REWRITE_COLUMN_REWRITE | AT_REWRITE_DEFAULT_VAL);
    // The WAL has nothing of what is written while a table is unlogged.
    bool has_unseen_writes = feed::find_source(table).value_or(feed::Source{}).method == feed::Method::Wal &&
                             reasons & AT_REWRITE_ALTER_PERSISTENCE;
    if (has_unseen_writes || (fills_columns && !IsA(statement, AlterTableStmt)))
        feed::mark(table, Mark::RowsChanged);
    else if (fills_columns)
        mark_values(table, columns_filled_by(table, statement, true));
}

void follow_drops(Node *statement) {
    if (all_streams().empty())
        return;
    pg::Vector<Oid> relations = pg::relations_from(dropped_relations);
    for (Oid relation : relations)
        if (find_stream(relation)) {
            if ((IsA(statement, DropStmt) && castNode(DropStmt, statement)->behavior == DROP_RESTRICT) ||
                (IsA(statement, DropOwnedStmt) && castNode(DropOwnedStmt, statement)->behavior == DROP_RESTRICT))
                refuse_to_drop_backlogs(relation, "Let them catch up, or use CASCADE.");
            forget_stream(relation);
        } else {
            // With remains, its rows have just been deleted one by one.
            feed::mark(relation, feed::find_remains(relation) ? Mark::MovedEmpty : Mark::Altered);
        }
    // Those that have only lost a column.
    relations.keep_if(pg::exists);
    if (!relations.empty())
        follow_streams(relations, false);
}

} // namespace

void install_ddl_handlers() {
    pg::on_ddl(pg::Event::End,
               {CMDTAG_ALTER_TABLE, CMDTAG_CREATE_TABLE, CMDTAG_CREATE_TABLE_AS, CMDTAG_SELECT_INTO,
                CMDTAG_CREATE_SCHEMA, CMDTAG_CREATE_VIEW, CMDTAG_ALTER_VIEW, CMDTAG_ALTER_TYPE,
                CMDTAG_CREATE_PUBLICATION, CMDTAG_ALTER_PUBLICATION},
               follow_ddl);
    pg::on_ddl(pg::Event::Rewrite, {}, follow_rewrite);
    pg::on_ddl(pg::Event::Drop, {}, follow_drops);
}

} // namespace trickle::relay
