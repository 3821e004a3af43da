#include "plan/tuning/sharing.hpp"

#include "core/hash.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "plan/dependencies/foundations.hpp"
#include "plan/rewrites/keys.hpp"
#include "plan/stages/block.hpp"
#include "plan/tuning/tuner.hpp"

namespace trickle::plan {

namespace {

/// What the functions, types and collations in the block mean at present.
void add_meaning(core::Digest &digest, const Block &block) {
    Query *query = pg::make_select();
    query->jointree->quals = pg::node(block.expressions());
    digest.add(text_of(block));
    digest.add(meaning_of(query, true).definitions);
    digest.add(collation_versions(query, {}));
}

/// `earlier` has those of the stages before it. Zero for a stage that is no plain join or fold, or that reads one.
uint64 digest_of(const Stage &stage, const pg::Vector<uint64> &earlier) {
    if ((stage.kind != Stage::Kind::Linear && stage.kind != Stage::Kind::Fold) || !is_tunable(stage))
        return 0;
    core::Digest digest;
    auto add = [&](auto... numbers) { (digest.add(static_cast<uint64>(numbers)), ...); };
    add(stage.kind, stage.input.size(), stage.fold.keys.size(), stage.fold.accumulators.size());
    digest.add(nodeToString(stage.ordering.clauses));
    for (const pg::ColumnType &column : stage.columns)
        digest.add(core::bytes_of(column));
    for (const SortGroupClause *key : stage.fold.keys)
        add(key->eqop);
    for (const Accumulator &accumulator : stage.fold.accumulators)
        add(accumulator.kind, accumulator.argument, accumulator.collation, accumulator.times);
    for (const FoldColumn &column : stage.fold.columns)
        add(column.accumulator, column.statistic, column.divisor);
    for (const Block &block : stage.input) {
        add_meaning(digest, block);
        for (const Input &input : block.inputs) {
            if ((input.stage && earlier[input.stage->number] == 0) || input.subquery)
                return 0;
            add(input.kind, input.table, input.with_children, input.is_lookup,
                input.stage ? earlier[input.stage->number] : 0);
            digest.add(nodeToString(input.function));
        }
    }
    return digest.value() | 1;
}

/// A table lacks a stage's order, and a join cannot count on its having just one row.
bool can_be_table(const Circuit &circuit, const Stage &stage) {
    pg::Vector<Reader> readers = tunable_readers(circuit, stage);
    auto joins = [](const Reader &reader) { return reader.block->inputs.size() > 1; };
    return !readers.empty() && !stage.columns.empty() && !stage.ordering.clauses &&
           !(stage.has_one_row() && std::ranges::any_of(readers, joins));
}

/// The tables that its stages read, with the columns that they read.
pg::Vector<Source> sources_read(const Circuit &circuit) {
    pg::Vector<Source> sources;
    for (const Stage *stage : circuit.stages)
        add_sources(sources, *stage);
    return sources;
}

bool is_same_source(const Source &a, const Source &b) {
    return a.table == b.table && a.with_children == b.with_children;
}

} // namespace

pg::Vector<Shareable> shareable_stages(const Circuit &circuit) {
    pg::Vector<uint64> digests;
    pg::Vector<Shareable> found;
    for (const Stage *stage : circuit.stages.span().first(circuit.stages.size() - 1))
        if (digests.push_back(digest_of(*stage, digests)) != 0 && can_be_table(circuit, *stage))
            found.insert(0, {stage, digests.back()});
    return found;
}

Circuit circuit_of(const Circuit &whole, const Stage &stage) {
    auto *root = pg::make<Stage>(Stage::Kind::Linear, 0, stage.columns);
    for (int i = 1; i <= stage.columns.size(); i++)
        root->names.push_back(psprintf("c%d", i));
    root->input = stage.kind == Stage::Kind::Linear ? stage.input : Linear{scan_of(&stage)};
    Circuit circuit = whole;
    circuit.query = circuit.rewritten = nullptr;
    circuit.stages = {root};
    circuit.relist();
    if ((circuit.key = infer_key(*root)))
        circuit.key->is_primary = false;
    circuit.sources = sources_read(circuit);
    for (Source &source : circuit.sources)
        source.tables = std::ranges::find_if(whole.sources, std::bind_front(is_same_source, source))->tables;
    return circuit;
}

void read_instead(Circuit &circuit, const Stage &stage, Oid table) {
    for (const Reader &reader : readers_of(&stage, circuit.stages)) {
        Input &input = reader.block->inputs[reader.input];
        input.kind = Input::Kind::Table;
        input.table = table;
        input.stage = nullptr;
        input.alias = "shared";
    }
    circuit.relist();
    if (!circuit.relations.contains(table)) {
        circuit.relations.push_back(table);
        circuit.sources.push_back({table, false, bms_add_range(nullptr, 1, stage.columns.size()), {table}, true});
    }
    pg::Vector<Source> read = sources_read(circuit);
    for (Source &source : circuit.sources)
        source.is_read = std::ranges::any_of(read, std::bind_front(is_same_source, source));
}

} // namespace trickle::plan
