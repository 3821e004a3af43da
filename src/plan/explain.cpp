#include "plan/explain.hpp"

#include "pg/values/values.hpp"
#include "plan/stages/block.hpp"
#include "plan/rewrites/threshold.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/advice.hpp"
#include "plan/stages/aggregate.hpp"
#include "plan/stages/fold.hpp"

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

void describe_fold(const Stage &stage, Lines &lines) {
    Lines keys = key_names(stage, stage.fold.keys.size()), aggregates;
    for (int column = stage.fold.keys.size(); column < stage.columns.size(); column++)
        if (stage.fold.accumulators[stage.fold.columns[column].accumulator].kind != Accumulation::Sample)
            aggregates.push_back(stage.names[column]);
    lines.push_back(key_line(keys));
    if (!aggregates.empty())
        lines.push_back(psprintf("  aggregates: %s", pg::joined(aggregates)));
    lines.push_back("  method: adds each change to the state of its group");
    const char *rest = "";
    for (const Accumulator &accumulator : stage.fold.accumulators)
        if (accumulator.is_extreme()) {
            Node *value = pg::strip_relabels(pg::nth(values_of(stage.input[0], 0, accumulator.argument).outputs, 0));
            bool is_plain = IsA(value, Var) && stage.input[0].input_of(castNode(Var, value)).kind == Input::Kind::Table;
            rest = is_plain ? ", and its next values when a min or max runs out"
                            : ", and all its rows when a min or max runs out";
            if (!is_plain)
                break;
        }
    lines.push_back(psprintf("  cost: one stored row for each changed group%s", rest));
}

void describe_tree(const Stage &stage, Lines &lines) {
    int keys = stage.fold.keys.size();
    lines.push_back(key_line(key_names(stage, keys)));
    lines.push_back(
        psprintf("  aggregates: %s", pg::joined(stage.names.span().subspan(keys, stage.tree.results.size()))));
    lines.push_back("  method: keeps the rows of each group in a sorted tree");
    const Tree::Result *whole = std::ranges::find_if(stage.tree.results, [](const Tree::Result &result) {
        return result.aggregate && (result.is_ordered || !OidIsValid(result.aggregate->combine));
    });
    lines.push_back(
        whole == stage.tree.results.end() ? "  cost: a few pages of the tree for each changed row"
        : whole->is_ordered
            ? "  cost: a few pages for a row added at the end of its group; the whole group for any other change"
            : "  cost: a few pages for a new row; its whole group for one that goes, as there is no combine function");
}

void describe_window(const Stage &stage, Lines &lines) {
    const Block &block = stage.input[0];
    Lines partition, costs = {"the changed rows"};
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(stage.ordering.clauses).first(stage.ordering.keys))
        partition.push_back(deparse(block, pg::nth(block.outputs, column_of(clause))));
    lines.push_back(psprintf("  for: %s", pg::joined(stage.window.names)));
    lines.push_back(key_line(partition));
    lines.push_back("  method: keeps its rows in order, and evaluates the functions around each change");
    if (!stage.window.framed.empty())
        costs.push_back("those whose frames hold them");
    if (!stage.window.running.empty())
        costs.push_back("those after them whose running values change");
    lines.push_back(psprintf("  cost: %s", pg::joined(costs)));
}

void describe_nearest(const Stage &stage, Lines &lines) {
    const Nearest &nearest = stage.nearest;
    lines.push_back(psprintf("  method: runs the subquery for each row of %s, and keeps the top " INT64_FORMAT,
                             input_name(stage.input[0], 0), nearest.count));
    lines.push_back(
        "  cost: one run for each changed outer row, and for each whose answer a changed inner row enters or leaves");
    if (nearest.search == Nearest::Search::Distance)
        lines.push_back(
            "  also: any inner change runs it again for the outer rows that have no distance, or too few rows");
    if (nearest.search == Nearest::Search::Join && !is_reached_by_index(nearest.probes[0], 0))
        lines.push_back(
            "  warning: no index finds those, so each changed inner row is compared with every stored answer");
}

void describe_keyed(const Stage &stage, Lines &lines) {
    const Keyed &keyed = stage.keyed;
    Lines keys = key_names(stage.keyed_input(), keyed.keys.size());
    lines.push_back(psprintf("  for: %s", keyed.purpose));
    lines.push_back(key_line(keys));
    if (keyed.top) {
        lines.push_back(psprintf("  method: reads the first " INT64_FORMAT
                                 " rows of each changed key from an ordered index",
                                 keyed.top->count));
        lines.push_back("  cost: those rows");
    } else {
        lines.push_back("  method: evaluates each changed key again, and applies the difference");
        lines.push_back("  cost: all the rows of each changed key");
    }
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
    lines.push_back("  cost: that of the query");
}

void warn_of_scans(const Block &block, Lines &lines) {
    auto is_stored = [](const Input &input) {
        return input.kind == Input::Kind::Table || input.kind == Input::Kind::Stage;
    };
    if (std::ranges::count_if(block.inputs.span(), is_stored) < 2)
        return;
    for (int i = 0; i < block.inputs.size(); i++) {
        const Input &input = block.inputs[i];
        bool is_small = input.stage && (input.stage->has_one_row() || (input.is_lookup && input.match == NIL));
        if (is_stored(input) && !is_small && !is_reached_by_index(block, i))
            lines.push_back(
                psprintf("  warning: no index can lead to %s, so a change of another input may read all of it",
                         input_name(block, i)));
    }
}

void describe_stage(const Stage &stage, bool is_root, Lines &lines) {
    lines.push_back(psprintf("Stage %d: %s", stage.number + 1, kind_name(stage)));
    if (stage.purpose)
        lines.push_back(psprintf("  for: %s", stage.purpose));
    for (const Block *block :
         stage.kind == Stage::Kind::Nearest ? pg::Vector<Block *>{stage.input.begin()} : stage.blocks()) {
        Lines inputs;
        for (int i = 0; i < block->inputs.size(); i++)
            inputs.push_back(input_name(*block, i));
        lines.push_back(psprintf("  %s: %s", inputs.size() > 1 ? "joins" : "reads",
                                 inputs.empty() ? "constants" : pg::joined(inputs)));
        if (stage.kind != Stage::Kind::Nearest)
            warn_of_scans(*block, lines);
    }
    switch (stage.kind) {
    case Stage::Kind::Linear:
        lines.push_back("  method: runs the query over the changed rows only");
        lines.push_back(std::ranges::all_of(stage.input, [](const Block &block) { return block.inputs.size() <= 1; })
                            ? "  cost: the changed rows"
                            : "  cost: the changed rows and their matches");
        break;
    case Stage::Kind::Fold:
        describe_fold(stage, lines);
        break;
    case Stage::Kind::Keyed:
        describe_keyed(stage, lines);
        break;
    case Stage::Kind::Window:
        describe_window(stage, lines);
        break;
    case Stage::Kind::Tree:
        describe_tree(stage, lines);
        break;
    case Stage::Kind::Nearest:
        describe_nearest(stage, lines);
        break;
    case Stage::Kind::Fixpoint:
        lines.push_back("  key: the whole row");
        lines.push_back("  method: steps on from new rows; retracts those that lose their earliest derivations");
        lines.push_back(
            "  cost: the rows that come or go, and all that follows from one that is now derived only later");
        break;
    case Stage::Kind::Clock:
        lines.push_back(psprintf("  method: evaluates %s at every refresh",
                                 deparse({}, pg::nth(pg::outputs_of(stage.recompute.query), 0))));
        lines.push_back("  cost: none; the scheduler sleeps until that changes a row");
        break;
    case Stage::Kind::Recompute:
        describe_recompute(stage, lines);
    }
    lines.push_back(is_root                           ? "  stores: the stream table"
                    : stage.kind == Stage::Kind::Fold ? "  stores: one row for each group"
                    : stage.kind == Stage::Kind::Tree ? "  stores: the distinct values of each group, packed"
                                                      : "  stores: its rows");
}

} // namespace

const char *kind_name(const Stage &stage) {
    constexpr const char *names[] = {"linear", "fold", "keyed recompute", "fixpoint", "clock", "recompute",
                                     "window", "tree", "nearest"};
    return stage.keyed.top ? "top-k" : names[static_cast<int>(stage.kind)];
}

pg::Vector<const char *> explain(const Circuit &circuit) {
    Lines lines, advice = advised_indexes(circuit);
    const Stage *recompute = circuit.recompute_stage();
    lines.push_back(recompute ? psprintf("Refresh: FULL, because of %s", recompute->recompute.cause)
                              : "Refresh: DIFFERENTIAL");
    for (const Stage *stage : circuit.stages)
        describe_stage(*stage, stage == &circuit.root() && circuit.query, lines);
    if (!circuit.key)
        lines.push_back("Key: none; rows are found by a hash of their values");
    else if (circuit.key->columns.empty())
        lines.push_back("Key: none needed; there is at most one row");
    else
        lines.push_back(psprintf("Key: %s (%s)", column_names(circuit.root(), circuit.key->columns),
                                 circuit.key->is_primary ? "primary key" : "found by hash: it may be null or long"));
    if (!advice.empty())
        lines.push_back("Indexes that would spare a scan:");
    for (const char *statement : advice)
        lines.push_back(psprintf("  %s", statement));
    return lines;
}

} // namespace trickle::plan
