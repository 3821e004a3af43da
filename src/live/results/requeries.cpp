#include "live/results/requeries.hpp"

#include "pg/values/json.hpp"

namespace trickle::live {

RequeryCounts RequeryCounts::from(Datum array) {
    RequeryCounts all;
    Datum *items;
    bool *nulls;
    int count;
    deconstruct_array(DatumGetArrayTypeP(array), INT8OID, sizeof(int64), true, TYPALIGN_DOUBLE, &items, &nulls, &count);
    std::copy_n(items, std::min<std::size_t>(count, all.counts_.size()), all.counts_.begin());
    return all;
}

Datum RequeryCounts::datum() const {
    pg::Vector<Datum> items;
    for (int64 count : counts_)
        items.push_back(Int64GetDatum(count));
    return PointerGetDatum(construct_array(items.begin(), items.size(), INT8OID, sizeof(int64), true, TYPALIGN_DOUBLE));
}

TRICKLE_SQL_FUNCTION(trickle_describe_requeries) {
    constexpr const char *reasons[] = {"new subscription",   "change",         "removal",
                                       "left the predicate", "worse rank",     "uncertain coverage",
                                       "two-phase commit",   "resource limit", "periodic repair"};
    static_assert(std::size(reasons) == static_cast<int>(Requery::Repair));
    RequeryCounts counts = RequeryCounts::from(PG_GETARG_DATUM(0));
    StringInfo members = makeStringInfo();
    int64 full = 0;
    for (int i = 0; i < std::ssize(reasons); i++)
        if (int64 count = counts[static_cast<Requery>(i + 1)]; count > 0) {
            appendStringInfo(members, "%s\"%s\":" INT64_FORMAT, full > 0 ? "," : "", reasons[i], count);
            full += count;
        }
    return pg::result_row(fcinfo, {Int64GetDatum(counts[Requery::ByKey]), Int64GetDatum(full),
                                   pg::Json{psprintf("{%s}", members->data)}.jsonb()});
}

} // namespace trickle::live
