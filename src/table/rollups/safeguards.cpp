#include "table/rollups/safeguards.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/ddl/events.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/restore.hpp"
#include "table/definition/rule.hpp"
#include "table/install.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/target.hpp"
#include "table/rollups/timeline.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "parser/parse_coerce.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::table {

namespace {

struct Outlook {
    /// Of the tables that are among the rollup's sources.
    pg::Vector<Departure> departures;
    /// True also if that cannot be told.
    bool has_unsettled_rows = true;
};

/// It keeps no lock, since the command is about to take stronger ones.
Outlook outlook_for(Oid rollup, const pg::Vector<Oid> &tables) {
    Outlook outlook;
    pg::peek([&] {
        const Compiled &compiled = compile(rollup);
        if (compiled.horizon == nullptr)
            return;
        run_as_table(compiled.definition, [&] {
            plan::Scale scale = compiled.horizon->scale();
            Rollup record = get_rollup(rollup);
            plan::Cut boundary = record.boundary.in(scale);
            Boundary moving(*compiled.horizon, compiled.circuit().division.floor);
            outlook.has_unsettled_rows = scale.is_before(boundary, moving.at(feed::dated(GetCurrentTimestamp())));
            for (Oid table : tables)
                if (std::ranges::count(compiled.partitions, table, &Partition::table) > 0)
                    outlook.departures.push_back({rollup, table,
                                                  is_wholly_below(compiled, table, record.state_from.in(scale)),
                                                  !is_wholly_below(compiled, table, boundary)});
        });
    });
    return outlook;
}

pg::Vector<Oid> members_of(std::span<const Oid> tables) {
    pg::Vector<Oid> members;
    for (Oid table : tables)
        members.append(pg::oids(find_all_inheritors(table, NoLock, nullptr)));
    return members;
}

pg::Vector<Oid> rollups_reading(const pg::Vector<Oid> &tables) {
    pg::Vector<Oid> readers;
    for (Oid table : tables)
        for (const feed::Subscription &subscription : feed::subscriptions_to(table))
            readers.push_back(subscription.consumer);
    readers.sort_distinct();
    readers.keep_if([](Oid reader) { return find_rollup(reader).has_value(); });
    return readers;
}

[[noreturn]] void ask_for_confirmation(Oid table, const char *loss) {
    ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
            errmsg("the change would %s stream table \"%s\"", loss, get_rel_name(table)),
            errdetail("Frozen rows may be all that is left of their sources."),
            errhint("To confirm it, give the table's name as the argument confirm of trickle.alter_stream_table()."));
    pg_unreachable();
}

/// As the table's owner, under a new snapshot. An error of the data counts as such a row.
template <class Condition>
bool may_have_row(const Definition &definition, Condition condition) {
    bool has_none = false;
    pg::push_statement_snapshot();
    run_as_table(definition, [&] { pg::attempt_on_data([&] { has_none = is_empty(definition.table, condition()); }); });
    PopActiveSnapshot();
    return !has_none;
}

/// Whether the value is another once it has been converted to the type and back.
Node *is_changed_by(Node *value, const ColumnDef *column) {
    auto convert = [](Node *from, Oid type, int32 typmod) {
        auto cast = [](Node *of, Oid to, int32 modifier) {
            return coerce_to_target_type(nullptr, of, exprType(of), to, modifier, COERCION_EXPLICIT,
                                         COERCE_EXPLICIT_CAST, -1);
        };
        Node *direct = cast(from, type, typmod);
        return direct ? direct : cast(cast(from, TEXTOID, -1), type, typmod);
    };
    Node *back = convert(convert(value, column->typeName->typeOid, column->typeName->typemod), exprType(value), -1);
    bool has_equality = pg::default_clause(exprType(value)) != nullptr;
    for (Node **side : {&value, &back})
        *side = has_equality ? *side : convert(*side, TEXTOID, -1);
    Oid collation = type_is_collatable(exprType(value)) ? C_COLLATION_OID : InvalidOid;
    return pg::boolean_test(pg::compare(pg::default_clause(exprType(value))->eqop, value, back, collation), IS_FALSE);
}

/// Rows that come with a partition count as on time, so those that have frozen by now are settled first.
void before_joining(Oid parent, Oid table) {
    if (!OidIsValid(parent) || !OidIsValid(table) ||
        std::ranges::all_of(members_of({&table, 1}), [](Oid member) { return pg::table_size(member) == 0; }))
        return;
    pg::Vector<Oid> family = pg::ancestors_of(parent);
    family.push_back(parent);
    for (Oid rollup : rollups_reading(members_of(family.span())))
        if (outlook_for(rollup, {}).has_unsettled_rows)
            try_to_close_history(rollup);
}

void before_family_change(Node *node) {
    if (!pg::changes_families(node) || !IsA(node, AlterTableStmt) || !has_rollups())
        return;
    Oid relation = pg::owned_relation(castNode(AlterTableStmt, node)->relation);
    for (const AlterTableCmd *command :
         pg::each<AlterTableCmd>(OidIsValid(relation) ? castNode(AlterTableStmt, node)->cmds : NIL)) {
        auto named = [&] { return RangeVarGetRelid(castNode(PartitionCmd, command->def)->name, NoLock, true); };
        if (command->subtype == AT_AttachPartition)
            before_joining(relation, named());
        else if (command->subtype == AT_AddInherit)
            before_joining(pg::owned_relation(castNode(RangeVar, command->def)), relation);
        else if (command->subtype == AT_DropInherit)
            before_losing_rows({&relation, 1}, true);
        else if (Oid partition = command->subtype == AT_DetachPartition ? named() : InvalidOid;
                 OidIsValid(partition) && pg::parents_of(partition).contains(relation))
            before_losing_rows({&partition, 1}, true);
    }
}

void before_column_rename(Node *node) {
    const auto *rename = reinterpret_cast<RenameStmt *>(node);
    Oid table = IsA(node, RenameStmt) && rename->renameType == OBJECT_COLUMN ? pg::owned_relation(rename->relation)
                                                                             : InvalidOid;
    // Our own changes of columns are made in such an operation, and end with the same names.
    if (!find_rollup(table) || InSecurityRestrictedOperation())
        return;
    lock_table(table);
    Definition definition = get_definition(table);
    Rollup rollup = get_rollup(table);
    run_as_table(definition, [&] {
        definition.frozen = with_column_renamed(definition.frozen, table, rename->subname, rename->newname);
        rollup.key = with_column_renamed(psprintf("%s IS NULL", rollup.key), table, rename->subname, rename->newname);
        rollup.key = pnstrdup(rollup.key, strlen(rollup.key) - strlen(" IS NULL"));
    });
    store_definition(definition);
    store_rollup(rollup);
}

/// For CREATE OR REPLACE of a view or a function.
void before_replacement(Node *node) {
    const auto *view = IsA(node, ViewStmt) ? castNode(ViewStmt, node) : nullptr;
    const auto *function = IsA(node, CreateFunctionStmt) ? castNode(CreateFunctionStmt, node) : nullptr;
    Oid relation = view && view->replace ? pg::owned_relation(view->view) : InvalidOid;
    if ((!OidIsValid(relation) && !(function && function->replace)) || !has_rollups())
        return;
    auto is_replaced = [&](Oid called) {
        return function && pg::is_same_text(get_func_name(called), strVal(llast(function->funcname))) &&
               pg::owns(ProcedureRelationId, called);
    };
    for (const Definition &definition : all_definitions()) {
        bool is_used = false;
        if (definition.frozen)
            pg::peek([&] {
                const Compiled &compiled = compile(definition.table);
                is_used = compiled.circuit().relations.contains(relation) ||
                          compiled.foundations.relations.contains(relation) ||
                          std::ranges::any_of(compiled.foundations.functions, is_replaced);
            });
        if (is_used)
            before_redefinition(definition.table);
    }
}

/// CASCADE takes only the rule of a rollup, which is not tied to it.
void keep_orphans(Node *) {
    for (const Definition &definition :
         has_rollups() &&
                 !pg::relations_from("SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'rule'")
                      .empty()
             ? all_definitions()
             : pg::Vector<Definition>())
        if (definition.frozen && pg::exists(definition.table) && !IsDefinedRewriteRule(definition.table, rule_name)) {
            ereport(WARNING,
                    errmsg("stream table \"%s\" has lost its query, and is now a plain table",
                           get_rel_name(definition.table)),
                    errdetail("It has frozen rows, so it was not dropped."),
                    errhint("Drop it, or import its rows into a new stream table with trickle.rewrite_history()."));
            disown(definition.table);
        }
}

} // namespace

void before_losing_rows(std::span<const Oid> named, bool leave) {
    pg::Vector<Oid> tables = has_rollups() ? members_of(named) : pg::Vector<Oid>();
    // What is frozen by now goes with a rollup's own partition, and the rest is computed again.
    for (Oid table : leave ? tables : pg::Vector<Oid>())
        if (Oid own = stream_table_of(table);
            own != table && !tables.contains(own) && find_rollup(own) && outlook_for(own, {}).has_unsettled_rows)
            try_to_close_history(own);
    for (Oid rollup : rollups_reading(tables)) {
        Outlook outlook = outlook_for(rollup, tables);
        if (outlook.has_unsettled_rows && std::ranges::any_of(outlook.departures, &Departure::feeds_live_rows)) {
            if (!try_to_close_history(rollup))
                continue;
            outlook = outlook_for(rollup, tables);
        }
        for (const Departure &departure : leave ? outlook.departures : pg::Vector<Departure>())
            store_departure(departure);
    }
}

void before_redefinition(Oid table) {
    if (find_rollup(table) && (!outlook_for(table, {}).has_unsettled_rows || try_to_close_history(table)))
        store_departure({table, table, false, true});
}

void require_still_frozen(const Definition &old, const char *wanted, bool has_new_query, bool is_confirmed) {
    std::optional<Horizon> horizon;
    auto parse = [&] { run_as_table(old, [&] { horizon = parse_horizon(wanted, NamedColumns::of(old.table)); }); };
    // It may name a column that only the new query has.
    if (ErrorData *error = wanted ? pg::attempt_on_data(parse) : nullptr;
        error && !(has_new_query && error->sqlerrcode == ERRCODE_UNDEFINED_COLUMN))
        ReThrowError(error);
    auto thaws = [&] {
        Node *is_frozen = get_rollup(old.table).frozen_condition();
        if (!horizon)
            return is_frozen;
        plan::Cut cut = Boundary(*horizon).at(feed::dated(GetCurrentTimestamp()));
        return pg::all_of(list_make2(is_frozen, horizon->scale().condition(horizon->key, {cut})));
    };
    if (!is_confirmed && may_have_row(old, thaws))
        ask_for_confirmation(old.table, "unfreeze rows of");
}

void require_values_kept(const Definition &definition, std::span<ColumnDef *> wanted, bool is_confirmed) {
    std::optional<Rollup> rollup = is_confirmed ? std::nullopt : find_rollup(definition.table);
    if (!rollup || !may_have_row(definition, [&] { return rollup->frozen_condition(); }))
        return;
    NamedColumns present = NamedColumns::of(definition.table);
    for (int i = 0; i < present.names.size(); i++) {
        auto successor = std::ranges::find(wanted, std::string_view(present.names[i]), &ColumnDef::colname);
        bool is_dropped = successor == wanted.end();
        if (!is_dropped && (*successor)->typeName->typeOid == present.types[i].type &&
            (*successor)->typeName->typemod == present.types[i].typmod)
            continue;
        // In this order, since a live value that cannot be converted would have the whole column emptied.
        auto loses = [&] {
            Node *value = present.types[i].var(1, i + 1);
            return pg::when(is_dropped ? pg::null_test(value, IS_NOT_NULL) : is_changed_by(value, *successor),
                            rollup->frozen_condition());
        };
        if (may_have_row(definition, loses))
            ask_for_confirmation(definition.table,
                                 psprintf("lose frozen values in column \"%s\" of", present.names[i]));
    }
}

void keep_if_frozen(Relation holder, TupleTableSlot *slot) {
    Oid table = stream_table_of(RelationGetRelid(holder));
    if (!find_rollup(table) || get_definition(table).is_external)
        return;
    lock_table(table);
    run_as_table(get_definition(table), [&] {
        engine::Writer writer(RelationGetRelid(holder));
        engine::Row row = writer.row_in(slot);
        // The first refresh of a restored table mends the live ones, but more may have frozen by then.
        if (get_state(table).is_restored ||
            pg::Formula(get_rollup(table).frozen_condition(), NamedColumns::of(table).types.span())
                .holds(row.values, row.nulls))
            writer.insert(row);
        writer.finish();
    });
}

void install_rollup_safeguards() {
    pg::on_ddl(pg::Event::Start, {CMDTAG_ALTER_TABLE}, before_family_change);
    pg::on_ddl(pg::Event::Start, {CMDTAG_ALTER_TABLE}, before_column_rename);
    pg::on_ddl(pg::Event::Start, {CMDTAG_CREATE_VIEW, CMDTAG_CREATE_FUNCTION}, before_replacement);
    pg::on_ddl(pg::Event::Drop, {}, keep_orphans);
}

} // namespace trickle::table
