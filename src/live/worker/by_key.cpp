// A row of the new result either involves a row that has come to some table, or was there before. The first kind is
// found by running the query once for each place that reads such a table, with only those rows there. Of the second
// kind, the stored ones are asked for again if any row has gone. The others still rank below those, unless one of
// those has gone or fallen, and only a full requery can then tell what takes its place.
//
// With GROUP BY, the first step gives only the keys of the groups to compute. A group that has lost a row cannot be
// found that way, and may have risen.
#include "live/worker/by_key.hpp"

#include "live/definition/occurrences.hpp"
#include "live/definition/rules.hpp"
#include "pg/fence.hpp"
#include "pg/trees/queries.hpp"

extern "C" {
#include "utils/sortsupport.h"
}

namespace trickle::live {

namespace {

constexpr int max_traced_places = 64, max_groups = 1000;

/// Null if the type has no equality.
Node *is_among(Node *expression, const pg::Vector<NullableDatum> &values) {
    Oid type = getBaseType(exprType(expression)), array_type = get_array_type(type);
    TypeCacheEntry *entry = lookup_type_cache(type, TYPECACHE_EQ_OPR);
    if (!OidIsValid(entry->eq_opr))
        return nullptr;
    pg::Vector<Datum> present;
    List *choices = NIL;
    for (const NullableDatum &value : values)
        if (!value.isnull)
            present.push_back(value.value);
    if (present.size() < values.size())
        choices = list_make1(pg::null_test(expression, IS_NULL));
    Oid collation = exprCollation(expression);
    if (OidIsValid(array_type) && present.size() > 1) {
        Datum array = PointerGetDatum(
            construct_array(present.begin(), present.size(), type, entry->typlen, entry->typbyval, entry->typalign));
        ScalarArrayOpExpr *test = makeNode(ScalarArrayOpExpr);
        test->opno = entry->eq_opr;
        test->opfuncid = get_opcode(entry->eq_opr);
        test->useOr = true;
        test->inputcollid = collation;
        test->args = list_make2(expression, makeConst(array_type, -1, collation, -1, array, false, false));
        return pg::any_of(lappend(choices, test));
    }
    for (Datum value : present)
        choices = lappend(
            choices, pg::compare(entry->eq_opr, expression,
                                 pg::node(makeConst(type, -1, collation, entry->typlen, value, false, entry->typbyval)),
                                 collation));
    return pg::any_of(choices);
}

Query *with_no_rows(const Query *query) {
    Query *empty = pg::make_select();
    for (const pg::ColumnType &type : pg::types_of(pg::outputs_of(query)))
        pg::add_output(empty, type.null());
    empty->jointree->quals = pg::bool_const(false);
    return empty;
}

/// Those of the rows whose key one of the others has too, or another of them. Such a row may be one match that was
/// found twice, or a second match that makes the key a duplicate.
Rows with_recurring_keys(const Rows &rows, const Rows &others) {
    Rows all = rows.copy(), recurring;
    all.append(others);
    std::ranges::sort(all, {}, &Row::key);
    for (int i = 1; i < all.size(); i++)
        if (all[i].key == all[i - 1].key)
            recurring.push_back(all[i]);
    return recurring;
}

class KeyedRequery {
  public:
    KeyedRequery(const Definition &definition, const Scope &scope, const Bound &bound)
        : definition_(definition), scope_(scope), query_(bound.query), limit_(bound.limit),
          is_grouped_(query_->hasAggs || query_->groupClause || query_->havingQual) {}

    Requery run(std::span<const Hit> hits, const RecentChanges &changes, Rows &rows) {
        if (!find_key())
            return Requery::UncertainCoverage;
        Hit all = {};
        pg::Vector<Occurrence> places;
        pg::Vector<Occurrence> everywhere = occurrences_in(query_, scope_);
        for (const Occurrence &place : everywhere)
            if (auto hit = std::ranges::find(hits, place.route, &Hit::route); hit != hits.end()) {
                if (!place.is_traceable)
                    return Requery::UncertainCoverage;
                all |= *hit;
                if (hit->has_new_row)
                    places.push_back(place);
            }
        // The others are to tables that functions read.
        if (!std::ranges::all_of(hits, [&](const Hit &hit) {
                return std::ranges::count(everywhere, hit.route, &Occurrence::route) > 0;
            }))
            return Requery::UncertainCoverage;
        if (all.has_old_row && is_grouped_)
            return all.has_deletion ? Requery::Removal : Requery::UncertainCoverage;
        if (places.size() > max_traced_places)
            return Requery::ResourceLimit;

        Rows involved;
        for (const Occurrence &place : places) {
            Query *narrowed = narrowed_to(place, changes.arrivals(place.pattern.table, place.pattern.with_children));
            if (narrowed == nullptr)
                return Requery::UncertainCoverage;
            involved.append(fetch_rows(definition_, scope_, narrowed));
            if (is_grouped_ && involved.size() > max_groups)
                return Requery::ResourceLimit;
        }
        Rows asked = is_grouped_ ? involved : all.has_old_row ? rows.copy() : Rows();
        if (!is_grouped_)
            asked.append(with_recurring_keys(involved, rows));
        // Each column of the key is matched by itself, so other rows may come too.
        int64 most = max_groups + 4 * int64{asked.size()};
        Rows fresh = asked.empty() ? Rows() : fetch_rows(definition_, scope_, for_keys(asked, most + 1));
        if (fresh.size() > most)
            return Requery::ResourceLimit;
        if (!with_recurring_keys(fresh, {}).empty())
            return Requery::UncertainCoverage;
        fresh.append(is_grouped_ ? Rows() : involved);
        return merge(rows, asked, fresh, all.has_deletion ? Requery::Removal : Requery::LeftPredicate);
    }

  private:
    struct KeyColumn {
        /// Over the query's FROM list.
        Node *expression;
        /// Its place in ORDER BY.
        int rank;
    };
    struct Ranked {
        Row row;
        const NullableDatum *values;
    };

    /// False if the query cannot be narrowed to keys.
    bool find_key() {
        if (query_->setOperations || query_->hasWindowFuncs || query_->hasDistinctOn || query_->groupingSets ||
            query_->hasTargetSRFs || query_->limitOffset)
            return false;
        std::span<SortGroupClause *> order = pg::each<SortGroupClause>(query_->sortClause);
        for (const char *name : definition_.key) {
            const TargetEntry *column = column_named(query_, name);
            Node *expression = pg::expand_group_references(query_, pg::node(column->expr));
            // Keys are told apart by their JSON.
            if (contain_aggs_of_level(expression, 0) || !prints_as_it_compares(pg::ColumnType::of(expression)))
                return false;
            key_.push_back({expression, static_cast<int>(std::ranges::find(order, column->ressortgroupref,
                                                                           &SortGroupClause::tleSortGroupRef) -
                                                         order.begin())});
        }
        for (SortGroupClause *clause : order) {
            SortSupportData &support = order_.push_back({});
            support.ssup_cxt = CurrentMemoryContext;
            support.ssup_collation = exprCollation(get_sortgroupclause_expr(clause, query_->targetList));
            support.ssup_nulls_first = clause->nulls_first;
            PrepareSortSupportFromOrderingOp(clause->sortop, &support);
        }
        return true;
    }

    static bool prints_as_it_compares(pg::ColumnType type) {
        Oid element = get_element_type(getBaseType(type.type));
        return pg::equal_means_identical(OidIsValid(element) ? pg::ColumnType{element, -1, type.collation} : type);
    }

    /// The query with only the rows that have come at this place. Null if there is no column to find them by.
    Query *narrowed_to(const Occurrence &place, const Arrivals *arrivals) const {
        List *conditions = NIL;
        for (const Arrivals::Column &column : arrivals ? arrivals->columns : pg::Vector<Arrivals::Column>()) {
            pg::ColumnType type = {};
            get_atttypetypmodcoll(place.pattern.table, column.number, &type.type, &type.typmod, &type.collation);
            // What the subscriber may not read here must not decide anything.
            if (Node *test = bms_is_member(column.number, place.pattern.columns)
                                 ? is_among(type.var(place.index, column.number), column.values)
                                 : nullptr)
                conditions = lappend(conditions, test);
        }
        if (conditions == NIL)
            return nullptr;

        Node *&where = place.owner->jointree->quals;
        Node *whole = std::exchange(where, make_and_qual(where, pg::all_of(conditions)));
        pg::Vector<Query *> rivals;
        for (RangeTblEntry *rival : pg::each<RangeTblEntry>(place.rivals))
            rivals.push_back(std::exchange(rival->subquery, with_no_rows(rival->subquery)));
        Query *narrowed = pg::copy(query_);
        where = whole;
        for (int i = 0; i < rivals.size(); i++)
            list_nth_node(RangeTblEntry, place.rivals, i)->subquery = rivals[i];

        if (is_grouped_) {
            narrowed->havingQual = nullptr;
            narrowed->limitCount = pg::int8_const(max_groups + 1);
        }
        return narrowed;
    }

    Query *for_keys(const Rows &rows, int64 limit) const {
        Query *query = pg::copy(query_);
        for (const auto &[expression, rank] : key_) {
            pg::Vector<NullableDatum> values;
            for (const Row &row : rows)
                values.push_back(rank_values(row)[rank]);
            query->jointree->quals = make_and_qual(query->jointree->quals, is_among(expression, values));
        }
        query->limitCount = pg::int8_const(limit);
        return query;
    }

    int compare(const NullableDatum *a, const NullableDatum *b) const {
        for (int i = 0; i < order_.size(); i++)
            if (int order = ApplySortComparator(a[i].value, a[i].isnull, b[i].value, b[i].isnull, &order_[i]);
                order != 0)
                return order;
        return 0;
    }

    /// `fresh` has the present rows for at least the keys that were asked for.
    Requery merge(Rows &rows, Rows asked, Rows fresh, Requery if_gone) {
        std::ranges::sort(asked, {}, &Row::key);
        std::ranges::sort(fresh, {}, &Row::key);
        pg::Vector<Ranked> all;
        for (const Row &old : rows)
            if (const Row *now = std::ranges::lower_bound(fresh, old.key, {}, &Row::key);
                now != fresh.end() && now->key == old.key) {
                if (compare(rank_values(*now).begin(), rank_values(old).begin()) > 0)
                    return Requery::WorseRank;
            } else if (std::ranges::binary_search(asked, old.key, {}, &Row::key)) {
                return if_gone;
            } else {
                all.push_back({old, rank_values(old).begin()});
            }
        for (const Row &row : fresh)
            if (&row == fresh.begin() || (&row)[-1].key != row.key)
                all.push_back({row, rank_values(row).begin()});
        // The server's sort stays within bounds whatever a user's comparison answers.
        qsort_arg(
            all.begin(), all.size(), sizeof(Ranked),
            [](const void *a, const void *b, void *self) {
                return static_cast<KeyedRequery *>(self)->compare(static_cast<const Ranked *>(a)->values,
                                                                  static_cast<const Ranked *>(b)->values);
            },
            this);
        rows = {};
        for (const Ranked &each : all.span().first(std::min<int64>(all.size(), limit_)))
            rows.push_back(each.row);
        return Requery::ByKey;
    }

    const Definition &definition_;
    const Scope &scope_;
    Query *query_;
    int64 limit_;
    bool is_grouped_;
    pg::Vector<KeyColumn> key_;
    pg::Vector<SortSupportData> order_;
};

} // namespace

Requery requery_by_key(const Definition &definition, const Scope &scope, const Bound &bound, std::span<const Hit> hits,
                       const RecentChanges &changes, Rows &rows) {
    // Narrowed, the query can fail where it would not as a whole: an aggregate then sees only a part of its group.
    Requery kind = Requery::UncertainCoverage;
    Bound own{pg::copy(bound.query), bound.limit};
    ErrorData *error =
        pg::attempt_on_data([&] { kind = KeyedRequery(definition, scope, own).run(hits, changes, rows); });
    return error && error->sqlerrcode == pg::live_quota_exceeded ? Requery::ResourceLimit : kind;
}

} // namespace trickle::live
