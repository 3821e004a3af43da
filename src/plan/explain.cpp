#include "plan/explain.hpp"

#include "pg/values.hpp"
#include "plan/block.hpp"

extern "C" {
#include "utils/ruleutils.h"
}

namespace trickle::plan {

namespace {

using Lines = pg::Vector<const char *>;

const char *joined(const Lines &items, const char *separator = ", ") {
    StringInfo all = makeStringInfo();
    for (const char *item : items)
        appendStringInfo(all, "%s%s", all->len > 0 ? separator : "", item);
    return all->data;
}

const char *input_name(const Input &input) {
    return input.kind == Input::Kind::Table   ? pg::qualified_name(input.table)
           : input.kind == Input::Kind::Stage ? psprintf("stage %d", input.stage->number + 1)
                                              : quote_identifier(input.alias);
}

const char *deparse(const Block &block, Node *expression) {
    PlannedStmt *statement = makeNode(PlannedStmt);
    List *names = NIL;
    for (const Input &input : block.inputs) {
        RangeTblEntry *entry = input.function ? input.function : makeNode(RangeTblEntry);
        if (input.kind == Input::Kind::Table) {
            entry->relid = input.table;
            entry->eref = makeAlias(input.alias, NIL);
        } else if (input.kind == Input::Kind::Stage) {
            entry->rtekind = RTE_SUBQUERY;
            entry->eref = makeAlias(psprintf("stage%d", input.stage->number + 1), NIL);
            for (const char *name : input.stage->names)
                entry->eref->colnames = lappend(entry->eref->colnames, makeString(pstrdup(name)));
        }
        statement->rtable = lappend(statement->rtable, entry);
        names = lappend(names, entry->eref->aliasname);
    }
    return deparse_expression(expression, deparse_context_for_plan_tree(statement, names), block.inputs.size() > 1,
                              false);
}

const char *column_names(const Stage &stage, const pg::Vector<int> &columns) {
    Lines names;
    for (int column : columns)
        names.push_back(quote_identifier(stage.names[column]));
    return joined(names);
}

bool may_rescan(const Fold &fold) {
    return std::any_of(fold.accumulators.begin(), fold.accumulators.end(), [](const Accumulator &accumulator) {
        return accumulator.may_rescan() && accumulator.kind != Accumulation::Sample;
    });
}

void describe_fold(const Stage &stage, Lines &lines) {
    Lines keys, aggregates;
    for (int column = 0; column < stage.columns.size(); column++)
        if (column < stage.fold.keys.size())
            keys.push_back(deparse(stage.input[0], static_cast<Node *>(list_nth(stage.input[0].outputs, column))));
        else if (stage.fold.accumulators[stage.fold.columns[column].accumulator].kind != Accumulation::Sample)
            aggregates.intern(stage.names[column]);
    lines.push_back(keys.empty() ? "  key: none, so one group" : psprintf("  key: %s", joined(keys)));
    if (!aggregates.empty())
        lines.push_back(psprintf("  aggregates: %s", joined(aggregates)));
    lines.push_back("  method: adds each change to the state of its group");
    if (may_rescan(stage.fold))
        lines.push_back("  reads a group again when its extremes run out, or a float leaves its sum");
}

void describe_stage(const Stage &stage, bool is_root, Lines &lines) {
    lines.push_back(psprintf("Stage %d: %s", stage.number + 1, kind_name(stage.kind)));
    for (const Block &block : stage.input) {
        Lines inputs;
        for (const Input &input : block.inputs)
            inputs.push_back(input_name(input));
        lines.push_back(
            psprintf("  %s: %s", inputs.size() > 1 ? "joins" : "reads", inputs.empty() ? "constants" : joined(inputs)));
    }
    if (stage.kind == Stage::Kind::Linear) {
        lines.push_back("  method: runs the query over the changed rows only");
    } else if (stage.kind == Stage::Kind::Fold) {
        describe_fold(stage, lines);
    } else {
        Lines sources;
        for (const Source &source : stage.recompute.sources)
            sources.push_back(pg::qualified_name(source.table));
        lines.push_back(psprintf("  because of: %s", stage.recompute.cause));
        if (!sources.empty())
            lines.push_back(psprintf("  reads: %s", joined(sources)));
        lines.push_back(psprintf("  method: evaluates its query whole %s, and applies the difference",
                                 stage.recompute.is_polled ? "at every refresh" : "when a source has changed"));
    }
    lines.push_back(is_root                           ? "  stores: the stream table"
                    : stage.kind == Stage::Kind::Fold ? "  stores: one row for each group"
                                                      : "  stores: its rows");
}

/// Suggests an index on the columns, unless one starts with any of them.
void advise(Oid table_oid, const Bitmapset *columns, Lines &advice) {
    Relation table = table_open(table_oid, AccessShareLock);
    bool is_served = false;
    for (Oid index_oid : pg::oids(RelationGetIndexList(table))) {
        Relation index = index_open(index_oid, AccessShareLock);
        is_served |= index->rd_index->indisvalid && RelationGetIndexPredicate(index) == NIL &&
                     bms_is_member(index->rd_index->indkey.values[0], columns);
        index_close(index, AccessShareLock);
    }
    table_close(table, NoLock);
    Lines names;
    for (int column : pg::members(columns))
        names.push_back(quote_identifier(get_attname(table_oid, static_cast<AttrNumber>(column), false)));
    const char *statement = psprintf("  CREATE INDEX ON %s (%s);", pg::qualified_name(table_oid), joined(names));
    auto is_same = [&](const char *other) { return strcmp(other, statement) == 0; };
    if (!is_served && std::none_of(advice.begin(), advice.end(), is_same))
        advice.push_back(statement);
}

void advise_stage(const Stage &stage, Lines &advice) {
    for (const Block &block : stage.input)
        for (int input = 0; input < block.inputs.size(); input++) {
            if (block.inputs[input].kind != Input::Kind::Table)
                continue;
            pg::Vector<Bitmapset *> lookups = lookup_columns(block, input);
            Bitmapset *grouped = nullptr;
            for (int key = 0; key < stage.fold.keys.size() && may_rescan(stage.fold); key++) {
                Node *value = pg::strip_relabels(static_cast<Node *>(list_nth(block.outputs, key)));
                if (IsA(value, Var) && castNode(Var, value)->varno == input + 1)
                    grouped = bms_add_member(grouped, castNode(Var, value)->varattno);
            }
            if (grouped)
                lookups.push_back(grouped);
            for (const Bitmapset *columns : lookups)
                advise(block.inputs[input].table, columns, advice);
        }
}

} // namespace

const char *kind_name(Stage::Kind kind) {
    return kind == Stage::Kind::Linear ? "linear" : kind == Stage::Kind::Fold ? "fold" : "recompute";
}

pg::Vector<const char *> explain(const Circuit &circuit) {
    Lines lines, advice;
    const Stage *recompute = circuit.recompute_stage();
    lines.push_back(recompute ? psprintf("Refresh: FULL, because of %s", recompute->recompute.cause)
                              : "Refresh: DIFFERENTIAL");
    for (const Stage *stage : circuit.stages) {
        describe_stage(*stage, stage == &circuit.root(), lines);
        advise_stage(*stage, advice);
    }
    if (!circuit.key)
        lines.push_back("Key: none; rows are found by a hash of their values");
    else if (circuit.key->columns.empty())
        lines.push_back("Key: none needed; there is at most one row");
    else
        lines.push_back(psprintf("Key: %s (%s)", column_names(circuit.root(), circuit.key->columns),
                                 circuit.key->is_primary ? "primary key" : "found by hash: it may be null or long"));
    if (!advice.empty())
        lines.push_back("Indexes that would spare a scan:");
    lines.append(advice);
    return lines;
}

} // namespace trickle::plan
