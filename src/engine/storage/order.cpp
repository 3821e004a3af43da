#include "engine/storage/order.hpp"

#include "engine/delta.hpp"
#include "plan/stages/block.hpp"

namespace trickle::engine {

RowOrder::RowOrder(std::span<const pg::ColumnType> columns, List *clauses) {
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(clauses)) {
        SortSupport key = keys_.push_back(pg::make<SortSupportData>());
        key->ssup_cxt = CurrentMemoryContext;
        key->ssup_attno = static_cast<AttrNumber>(clause->tleSortGroupRef);
        key->ssup_collation = columns[plan::column_of(clause)].collation;
        key->ssup_nulls_first = clause->nulls_first;
        PrepareSortSupportFromOrderingOp(clause->sortop, key);
    }
}

int RowOrder::compare_at(int key, Row a, Row b) const {
    int column = keys_[key]->ssup_attno - 1;
    return ApplySortComparator(a.values[column], a.nulls[column], b.values[column], b.nulls[column], keys_[key]);
}

int RowOrder::agreement(Row a, Row b) const {
    int key = 0;
    while (key < size() && compare_at(key, a, b) == 0)
        key++;
    return key;
}

int RowOrder::compare(Row a, Row b, int count) const {
    for (int key = 0; key < count; key++)
        if (int order = compare_at(key, a, b); order != 0)
            return order;
    return 0;
}

SortedRows::SortedRows(TupleDesc columns, List *clauses)
    : in_(MakeSingleTupleTableSlot(columns, &TTSOpsVirtual)),
      out_(MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple)) {
    pg::Vector<AttrNumber> numbers;
    pg::Vector<Oid> operators, collations;
    pg::Vector<bool> nulls_first;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(clauses)) {
        numbers.push_back(static_cast<AttrNumber>(clause->tleSortGroupRef));
        operators.push_back(clause->sortop);
        collations.push_back(TupleDescAttr(columns, plan::column_of(clause))->attcollation);
        nulls_first.push_back(clause->nulls_first);
    }
    sort_ = tuplesort_begin_heap(columns, numbers.size(), numbers.begin(), operators.begin(), collations.begin(),
                                 nulls_first.begin(), refresh_memory / 2, nullptr, TUPLESORT_RANDOMACCESS);
}

void SortedRows::add(Row row) {
    tuplesort_puttupleslot(sort_, row.store_in(in_));
}

void SortedRows::rewind() {
    if (std::exchange(is_sorted_, true))
        tuplesort_rescan(sort_);
    else
        tuplesort_performsort(sort_);
    advance();
}

void SortedRows::advance() {
    CHECK_FOR_INTERRUPTS();
    tuplesort_gettupleslot(sort_, true, false, out_, nullptr);
}

void HeldRow::hold(Row row) {
    MinimalTuple tuple = pg::in_context(slot_->tts_mcxt, [&] {
        return pg::form_minimal_tuple(slot_->tts_tupleDescriptor, const_cast<Datum *>(row.values),
                                      const_cast<bool *>(row.nulls));
    });
    ExecStoreMinimalTuple(tuple, slot_, true);
}

SortGroupClause *by_number(int column) {
    return pg::clause_for(pg::default_clause(INT8OID), column + 1);
}

} // namespace trickle::engine
