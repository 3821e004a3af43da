#include "live/results/rows.hpp"

#include "engine/joins/execute.hpp"
#include "live/subscribers/subscription.hpp"
#include "live/definition/rules.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/settings.hpp"
#include "pg/values/json_values.hpp"
#include "live/definition/member_values.hpp"

namespace trickle::live {

const char *const requery_text = "(live query)";

namespace {

void require_within(int64 size, int64 quota, const Definition &definition) {
    if (size > quota)
        ereport(ERROR, errcode(pg::live_quota_exceeded),
                errmsg("the result of live query \"%s\" takes more than " INT64_FORMAT " kB", definition.name,
                       quota / 1024),
                errhint("Select fewer rows or columns, or raise trickle.max_live_result for the subscriber."));
}

std::string_view view_of(StringInfo text) {
    return {pnstrdup(text->data, text->len), static_cast<std::size_t>(text->len)};
}

class RowWriter {
  public:
    RowWriter(const Definition &definition, const Query *query) {
        for (const TargetEntry *entry : pg::each<TargetEntry>(query->targetList)) {
            Oid type = exprType(pg::node(entry->expr));
            columns_.push_back({entry->resname, pg::JsonType::of(type), get_typlen(type), get_typbyval(type)});
        }
        for (const TargetEntry *column : columns_of(definition.query))
            shown_.push_back(column->resno - 1);
        for (const char *name : definition.key)
            key_.push_back(column_named(definition.query, name)->resno - 1);
        for (SortGroupClause *clause : pg::each<SortGroupClause>(definition.is_graph() ? query->sortClause : NIL))
            rank_.push_back(get_sortgroupclause_tle(clause, query->targetList)->resno - 1);
    }

    /// Calls `count(bytes)` for each value before it is fetched.
    template <class Count>
    NullableDatum *copy(engine::Row row, Count count) const {
        auto *values = pg::make_array<NullableDatum>(columns_.size());
        for (int i = 0; i < columns_.size(); i++) {
            const Column &column = columns_[i];
            if ((values[i].isnull = row.nulls[i] || !(i < shown_.size() || rank_.contains(i))))
                continue;
            count(column.length == -1 ? static_cast<int64>(toast_raw_datum_size(row.values[i])) : column.length);
            values[i].value = column.length == -1 ? PointerGetDatum(PG_DETOAST_DATUM_COPY(row.values[i]))
                                                  : datumCopy(row.values[i], column.is_by_value, column.length);
        }
        return values;
    }

    Row write(const NullableDatum *values) { return {object(key_, values), object(shown_, values), rank(values)}; }

  private:
    struct Column {
        const char *name;
        pg::JsonType *type;
        int16 length;
        bool is_by_value;
    };

    std::string_view object(const pg::Vector<int> &members, const NullableDatum *values) {
        resetStringInfo(out_);
        appendStringInfoChar(out_, '{');
        for (int i : members) {
            pg::append(out_, out_->len > 1 ? "," : "");
            pg::append_json_string(out_, columns_[i].name);
            appendStringInfoChar(out_, ':');
            values[i].isnull ? pg::append(out_, "null") : columns_[i].type->append_json(out_, values[i].value);
        }
        appendStringInfoChar(out_, '}');
        return view_of(out_);
    }

    std::string_view rank(const NullableDatum *values) const {
        Size size = 0;
        for (int i : rank_)
            size += datumEstimateSpace(values[i].value, values[i].isnull, columns_[i].is_by_value, columns_[i].length);
        char *start = pg::make_array<char>(size), *end = start;
        for (int i : rank_)
            datumSerialize(values[i].value, values[i].isnull, columns_[i].is_by_value, columns_[i].length, &end);
        return {start, size};
    }

    pg::Vector<Column> columns_;
    /// Indexes of columns.
    pg::Vector<int> shown_, key_, rank_;
    StringInfo out_ = makeStringInfo();
};

} // namespace

Rows fetch_rows(const Definition &definition, const Scope &scope, const Query *query) {
    // A setting that a process has once had reads as empty from then on, where a new session would have none.
    Query *run = plan::with_custom_settings(pg::copy(query), scope.settings.span());
    list_memberships(run, scope.settings.span());
    for (TargetEntry *entry : pg::each<TargetEntry>(run->targetList))
        entry->resjunk = false;
    RowWriter writer(definition, run);
    MemoryContext context = CurrentMemoryContext;
    // This only bounds the memory. A value can take more room than its JSON does.
    constexpr int64 slack = 8;
    int64 quota = size_quota(scope.role), size = 0;
    pg::Vector<const NullableDatum *> fetched;
    auto take = [&](engine::Row row) {
        pg::in_context(context, [&] {
            fetched.push_back(
                writer.copy(row, [&](int64 bytes) { require_within((size += bytes) / slack, quota, definition); }));
        });
    };
    engine::run_whole(run, false, take, requery_text);

    Rows rows;
    size = 0;
    pg::run_with_output_settings(scope.role, [&] {
        for (const NullableDatum *values : fetched)
            require_within(size += std::ssize(rows.push_back(writer.write(values)).data), quota, definition);
    });
    return rows;
}

void check_rows(const Definition &definition, const Scope &scope, const Rows &rows) {
    require_within(size_of(rows), size_quota(scope.role), definition);
    if (rows.size() > 1 && (definition.key.empty() || !definition.query->limitCount))
        ereport(ERROR, errcode(pg::duplicate_live_key),
                errmsg("live query \"%s\" gives more than one row", definition.name),
                errhint("Create it with a key, an ORDER BY and a LIMIT."));
    std::span<const core::KeyedRow> all = keyed(rows);
    if (int index = pg::call_core([&] { return core::find_duplicate_key(all); }); index >= 0)
        ereport(ERROR, errcode(pg::duplicate_live_key),
                errmsg("live query \"%s\" gives two rows with the key %.*s", definition.name,
                       static_cast<int>(rows[index].key.size()), rows[index].key.data()),
                errhint("Create it with a key that tells its rows apart, or with DISTINCT."));
}

int64 size_of(const Rows &rows) {
    int64 size = 0;
    for (const Row &row : rows)
        size += std::ssize(row.data);
    return size;
}

std::span<const core::KeyedRow> keyed(const Rows &rows) {
    pg::Vector<core::KeyedRow> all;
    for (const Row &row : rows)
        all.push_back({row.key, row.data});
    return all.span();
}

pg::Vector<NullableDatum> rank_values(const Row &row) {
    pg::Vector<NullableDatum> values;
    for (char *next = const_cast<char *>(row.rank.data()); next < row.rank.end();) {
        NullableDatum &value = values.push_back({});
        value.value = datumRestore(&next, &value.isnull);
    }
    return values;
}

} // namespace trickle::live
