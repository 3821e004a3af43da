// Whatever prints a member, be it a cast, to_jsonb() or a user's function, ends in enum_out(), which has no hook. So
// this writes the label into the backend's own cached copy of the pg_enum row, and puts the real one back afterwards.
#include "pg/values/labels.hpp"

extern "C" {
#include "utils/plancache.h"
#include "catalog/pg_enum.h"
}

namespace trickle::pg {

namespace {

/// A cache entry that is pinned, and shows another label than its own.
struct Disguise {
    HeapTuple entry;
    NameData real_label;

    FormData_pg_enum &form() const { return *reinterpret_cast<Form_pg_enum>(GETSTRUCT(entry)); }

    /// False if an invalidation has put a new entry in its place.
    bool is_still_cached() const {
        HeapTuple now = SearchSysCache1(ENUMOID, form().oid);
        if (now)
            ReleaseSysCache(now);
        return now == entry;
    }
};

/// Returns whether the work saw those labels throughout.
bool try_with_labels(std::span<const JsonType::Label> labels, void (*work)(void *), void *argument) {
    // Not on the stack, where a change might not outlive the jump of an error.
    auto *disguises = make<Vector<Disguise>>();
    volatile bool has_held = false;
    PG_TRY();
    {
        for (const JsonType::Label &label : labels) {
            Disguise disguise = {SearchSysCache1(ENUMOID, label.member), {}};
            if (disguise.entry && label.text != NameStr(disguise.form().enumlabel)) {
                disguise.real_label = disguise.form().enumlabel;
                disguises->push_back(disguise);
                namestrcpy(&disguise.form().enumlabel, pnstrdup(label.text.data(), label.text.size()));
            } else if (disguise.entry) {
                ReleaseSysCache(disguise.entry);
            }
        }
        // A function's plan may have folded a label into a constant.
        if (!disguises->empty())
            ResetPlanCache();
        work(argument);
        has_held = std::ranges::all_of(*disguises, &Disguise::is_still_cached);
    }
    PG_FINALLY();
    {
        for (int i = disguises->size(); i-- > 0;) {
            (*disguises)[i].form().enumlabel = (*disguises)[i].real_label;
            ReleaseSysCache((*disguises)[i].entry);
        }
        if (!disguises->empty())
            ResetPlanCache();
    }
    PG_END_TRY();
    return has_held;
}

} // namespace

void with_labels(std::span<const JsonType::Label> labels, void (*work)(void *), void *argument) {
    if (labels.empty())
        return work(argument);
    while (!try_with_labels(labels, work, argument))
        CHECK_FOR_INTERRUPTS();
}

} // namespace trickle::pg
