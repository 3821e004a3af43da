#pragma once

#include "pg/trees/nodes.hpp"
#include "pg/values/values.hpp"

namespace trickle::pg {

/// An expression of a row's columns, ready to be evaluated for many rows. Its Vars count those from 1.
class Formula {
  public:
    Formula(Node *expression, std::span<const ColumnType> columns)
        : state_(ExecInitExpr(expression_planner(expr(expression)), nullptr)), context_(CreateStandaloneExprContext()) {
        TupleDesc descriptor = CreateTemplateTupleDesc(static_cast<int>(columns.size()));
        for (AttrNumber number = 1; ColumnType column : columns)
            TupleDescInitEntry(descriptor, number++, nullptr, column.type, column.typmod, 0);
        context_->ecxt_scantuple = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual);
    }

    /// The result lasts until the next call.
    NullableValue operator()(const Datum *values, const bool *nulls) const {
        TupleTableSlot *row = ExecClearTuple(context_->ecxt_scantuple);
        std::copy_n(values, row->tts_tupleDescriptor->natts, row->tts_values);
        std::copy_n(nulls, row->tts_tupleDescriptor->natts, row->tts_isnull);
        return of(row);
    }
    /// For a row of one value.
    NullableValue operator()(Datum value) const {
        TupleTableSlot *row = ExecClearTuple(context_->ecxt_scantuple);
        row->tts_values[0] = value;
        row->tts_isnull[0] = false;
        return of(row);
    }
    bool holds(const Datum *values, const bool *nulls) const {
        return DatumGetBool((*this)(values, nulls).value_or(0));
    }

  private:
    NullableValue of(TupleTableSlot *row) const {
        ResetExprContext(context_);
        ExecStoreVirtualTuple(row);
        bool is_null;
        Datum result = ExecEvalExprSwitchContext(state_, context_, &is_null);
        return is_null ? NullableValue() : result;
    }

    ExprState *state_;
    ExprContext *context_;
};

} // namespace trickle::pg
