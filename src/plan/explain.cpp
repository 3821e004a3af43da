#include "plan/explain.hpp"

#include "pg/values/values.hpp"
#include "plan/stages/block.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/threshold.hpp"
#include "plan/rewrites/settle.hpp"

extern "C" {
#include "utils/ruleutils.h"
}

namespace trickle::plan {

namespace {

using Lines = pg::Vector<const char *>;

const char *input_name(const Block &block, int index) {
    const Input &input = block.inputs[index];
    const char *name = input.kind == Input::Kind::Table   ? pg::qualified_name(input.table)
                       : input.kind == Input::Kind::Stage ? psprintf("stage %d", input.stage->number + 1)
                                                          : quote_identifier(input.alias);
    return input.is_lookup                       ? psprintf("%s (looked up)", name)
           : threshold_comparisons(block, index) ? psprintf("%s (threshold)", name)
                                                 : name;
}

const char *deparse(const Block &block, Node *expression) {
    PlannedStmt *statement = makeNode(PlannedStmt);
    List *names = NIL;
    for (const Input &input : block.inputs) {
        RangeTblEntry *entry = input.function ? input.function : makeNode(RangeTblEntry);
        if (input.kind == Input::Kind::Table) {
            entry->relid = input.table;
            entry->eref = makeAlias(input.alias, NIL);
        } else if (input.kind != Input::Kind::Function) {
            entry->rtekind = RTE_SUBQUERY;
            entry->eref = makeAlias(input.stage ? psprintf("stage%d", input.stage->number + 1) : input.alias, NIL);
            for (int i = 0; i < (input.stage ? input.stage->names.size()
                                             : list_length(input.subquery ? input.subquery->targetList : input.sets));
                 i++)
                entry->eref->colnames =
                    lappend(entry->eref->colnames, makeString(pstrdup(input.stage ? input.stage->names[i] : "value")));
        }
        statement->rtable = lappend(statement->rtable, entry);
        names = lappend(names, entry->eref->aliasname);
    }
    return deparse_expression(without_checks(expression, true), deparse_context_for_plan_tree(statement, names),
                              block.inputs.size() > 1, false);
}

/// The first outputs of a stage's input. A constant is a key only so that there is one.
Lines key_names(const Stage &stage, int count) {
    Lines names;
    for (Node *key : pg::each<Node>(list_copy_head(stage.input[0].outputs, count)))
        if (!IsA(key, Const))
            names.push_back(deparse(stage.input[0], key));
    return names;
}

const char *key_line(const Lines &keys) {
    return keys.empty() ? "  key: none, so one group" : psprintf("  key: %s", pg::joined(keys));
}

const char *column_names(const Stage &stage, const pg::Vector<int> &columns) {
    Lines names;
    for (int column : columns)
        names.push_back(quote_identifier(stage.names[column]));
    return pg::joined(names);
}

bool may_rescan(const Fold &fold) {
    return std::ranges::any_of(fold.accumulators, &Accumulator::is_extreme);
}

void describe_fold(const Stage &stage, Lines &lines) {
    Lines keys = key_names(stage, stage.fold.keys.size()), aggregates;
    for (int column = stage.fold.keys.size(); column < stage.columns.size(); column++)
        if (stage.fold.accumulators[stage.fold.columns[column].accumulator].kind != Accumulation::Sample)
            aggregates.push_back(stage.names[column]);
    lines.push_back(key_line(keys));
    if (!aggregates.empty())
        lines.push_back(psprintf("  aggregates: %s", pg::joined(aggregates)));
    lines.push_back("  method: adds each change to the state of its group");
    if (may_rescan(stage.fold))
        lines.push_back("  reads a group again when its extremes run out, or a float leaves its sum");
}

void describe_keyed(const Stage &stage, Lines &lines) {
    const Keyed &keyed = stage.keyed;
    Lines keys = key_names(stage.keyed_input(), keyed.keys.size());
    lines.push_back(psprintf("  for: %s", keyed.purpose));
    lines.push_back(key_line(keys));
    if (keyed.top)
        lines.push_back(psprintf("  method: reads the first " INT64_FORMAT
                                 " rows of each changed key from an ordered index",
                                 keyed.top->count));
    else
        lines.push_back("  method: evaluates each changed key again, and applies the difference");
    if (keys.empty() && !keyed.top)
        lines.push_back("  warning: the whole input is one group, so every change costs as much as reading all of it");
}

void describe_recompute(const Stage &stage, Lines &lines) {
    Lines sources;
    for (const Source &source : stage.recompute.sources)
        sources.push_back(pg::qualified_name(source.table));
    lines.push_back(psprintf("  because of: %s", stage.recompute.cause));
    if (!sources.empty())
        lines.push_back(psprintf("  reads: %s", pg::joined(sources)));
    lines.push_back(psprintf("  method: evaluates its query whole %s, and applies the difference",
                             stage.recompute.is_polled ? "at every refresh" : "when a source has changed"));
}

/// An input that no plain column leads to is read whole when another one changes, unless an index on an expression
/// fits.
void warn_of_scans(const Block &block, Lines &lines) {
    auto is_stored = [](const Input &input) {
        return input.kind == Input::Kind::Table || input.kind == Input::Kind::Stage;
    };
    if (std::ranges::count_if(block.inputs.span(), is_stored) < 2)
        return;
    for (int i = 0; i < block.inputs.size(); i++) {
        const Input &input = block.inputs[i];
        bool is_small = input.stage && (input.stage->has_one_row() || (input.is_lookup && input.match == NIL));
        if (is_stored(input) && !is_small && lookup_columns(block, i).empty())
            lines.push_back(
                psprintf("  warning: no plain column leads to %s, so a change of another input may read all of it",
                         input_name(block, i)));
    }
}

void describe_stage(const Stage &stage, bool is_root, Lines &lines) {
    lines.push_back(psprintf("Stage %d: %s", stage.number + 1, kind_name(stage)));
    for (const Block *block : stage.blocks()) {
        Lines inputs;
        for (int i = 0; i < block->inputs.size(); i++)
            inputs.push_back(input_name(*block, i));
        lines.push_back(psprintf("  %s: %s", inputs.size() > 1 ? "joins" : "reads",
                                 inputs.empty() ? "constants" : pg::joined(inputs)));
        warn_of_scans(*block, lines);
    }
    switch (stage.kind) {
    case Stage::Kind::Linear:
        lines.push_back("  method: runs the query over the changed rows only");
        break;
    case Stage::Kind::Fold:
        describe_fold(stage, lines);
        break;
    case Stage::Kind::Keyed:
        describe_keyed(stage, lines);
        break;
    case Stage::Kind::Window:
    case Stage::Kind::Tree:
        break;
    case Stage::Kind::Fixpoint:
        lines.push_back("  key: the whole row");
        lines.push_back("  method: steps on from new rows; retracts what follows from lost ones, and derives it again");
        break;
    case Stage::Kind::Clock:
        lines.push_back(psprintf("  method: evaluates %s at every refresh",
                                 deparse({}, pg::nth(pg::outputs_of(stage.recompute.query), 0))));
        break;
    case Stage::Kind::Recompute:
        describe_recompute(stage, lines);
    }
    lines.push_back(is_root                           ? "  stores: the stream table"
                    : stage.kind == Stage::Kind::Fold ? "  stores: one row for each group"
                                                      : "  stores: its rows");
}

/// Suggests an index on the columns, unless one starts with any of them.
void advise(Oid table_oid, const Bitmapset *columns, Lines &advice) {
    bool is_served = false;
    each_whole_index(table_oid, [&](Relation, Relation index) {
        is_served |= bms_is_member(index->rd_index->indkey.values[0], columns);
    });
    Lines names;
    for (int column : pg::members(columns))
        names.push_back(quote_identifier(get_attname(table_oid, static_cast<AttrNumber>(column), false)));
    const char *statement = psprintf("  CREATE INDEX ON %s (%s);", pg::qualified_name(table_oid), pg::joined(names));
    auto is_same = [&](const char *other) { return strcmp(other, statement) == 0; };
    if (!is_served && std::none_of(advice.begin(), advice.end(), is_same))
        advice.push_back(statement);
}

void advise_block(const Stage &stage, const Block &block, Lines &advice) {
    for (int input = 0; input < block.inputs.size(); input++) {
        if (block.inputs[input].kind != Input::Kind::Table)
            continue;
        pg::Vector<Bitmapset *> lookups = lookup_columns(block, input);
        Bitmapset *grouped = nullptr;
        for (int key = 0; key < stage.fold.keys.size() && may_rescan(stage.fold); key++) {
            Node *value = pg::strip_relabels(pg::nth(block.outputs, key));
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

const char *kind_name(const Stage &stage) {
    constexpr const char *names[] = {"linear", "fold",      "keyed recompute", "fixpoint",
                                     "clock",  "recompute", "window",          "tree"};
    return stage.keyed.top ? "top-k" : names[static_cast<int>(stage.kind)];
}

pg::Vector<const char *> explain(const Circuit &circuit) {
    Lines lines, advice;
    const Stage *recompute = circuit.recompute_stage();
    lines.push_back(recompute ? psprintf("Refresh: FULL, because of %s", recompute->recompute.cause)
                              : "Refresh: DIFFERENTIAL");
    for (const Stage *stage : circuit.stages) {
        describe_stage(*stage, stage == &circuit.root(), lines);
        for (const Block *block : stage->blocks())
            advise_block(*stage, *block, advice);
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
