#include "feed/buffers/dates.hpp"

#include "feed/capture/pending.hpp"

namespace trickle::feed {

int clock_offset = 0;

void record_origin(Oid relation, Period period) {
    if (std::optional<Source> source = find_source(relation); source && source->is_read)
        for (TimestampTz time : {period.earliest, period.latest})
            mark_origin(*source, time);
}

void Dates::add(const SegmentScan &batch) {
    if (batch.changes() == origin)
        origins_.push_back({{batch.xid(), batch.flush()}, batch.written_at()});
    else if (commits_.empty() || commits_.back().xid != batch.xid())
        commits_.push_back({batch.xid(), batch.written_at()});
    else
        commits_.back().time = std::max(commits_.back().time, batch.written_at());
}

void Dates::finish() {
    std::ranges::sort(commits_, {}, [](Commit commit) { return std::pair(commit.xid, -commit.time); });
    std::ranges::sort(origins_, {}, &Origin::place);
    // A table can be a source twice.
    auto is_same = [](const Origin &a, const Origin &b) { return a.place == b.place; };
    origins_.truncate(static_cast<int>(std::unique(origins_.begin(), origins_.end(), is_same) - origins_.begin()));
}

Period Dates::of(const SegmentScan &batch, bool is_derived) const {
    std::array<uint64, 2> place = {batch.xid(), batch.flush()};
    int first = static_cast<int>(std::ranges::lower_bound(origins_, place, {}, &Origin::place) - origins_.begin()) & ~1;
    if (is_derived && first + 1 < origins_.size() && origins_[first].place[0] == batch.xid())
        return {origins_[first].time, origins_[first + 1].time};
    const Commit *commit = std::ranges::lower_bound(commits_, batch.xid(), {}, &Commit::xid);
    TimestampTz time = commit != commits_.end() && commit->xid == batch.xid() ? commit->time : batch.written_at();
    return {time, time};
}

} // namespace trickle::feed
