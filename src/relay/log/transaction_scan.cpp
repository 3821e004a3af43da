#include "relay/log/transaction_scan.hpp"

namespace trickle::relay {

void Lane::begin(core::Xid xid, std::span<const core::RunPlace> places) {
    xid_ = xid;
    places_ = places;
    size_ = core::Transaction{{}, places}.changes();
    stretch_ = {};
    rewind();
}

void Lane::rewind() {
    run_ = places_.first(0);
    index_ = run_start_ = run_end_ = 0;
}

void Lane::go_to(int64 index) {
    if (index < run_start_)
        rewind();
    for (index_ = index; index_ >= run_end_ && run_end_ < size_;) {
        std::span<const core::RunPlace> rest(run_.end(), places_.end());
        run_ = {rest.begin(), std::ranges::upper_bound(rest, rest[0].run, {}, &core::RunPlace::run)};
        run_start_ = std::exchange(run_end_, run_end_ + core::Transaction{{}, run_}.changes());
    }
}

bool Lane::load() {
    if (index_ >= stretch_.before && index_ < stretch_.before + stretch_.entries.size())
        return true;
    CHECK_FOR_INTERRUPTS();
    MemoryContextReset(context_);
    std::optional<Stretch> stretch =
        pg::in_context(context_, [&] { return reader_.read(xid_, run_, index_ - run_start_); });
    stretch_ = stretch.value_or(Stretch{});
    stretch_.before += run_start_;
    return stretch.has_value();
}

void TransactionScan::begin(const core::Transaction &transaction, int64 skipped) {
    std::span<const core::RunPlace> places = transaction.places;
    auto first_decoded = std::ranges::lower_bound(places, feed::first_decoded_run, {}, &core::RunPlace::run);
    written_.begin(transaction.head.xid, {places.begin(), first_decoded});
    decoded_.begin(transaction.head.xid, {first_decoded, places.end()});

    // A binary search for how many of those changes are the writer's.
    skipped = std::min(skipped, written_.size() + decoded_.size());
    int64 least = std::max<int64>(skipped - decoded_.size(), 0), most = std::min(skipped, written_.size());
    while (least < most) {
        int64 middle = (least + most) / 2;
        written_.go_to(middle);
        decoded_.go_to(skipped - middle - 1);
        if (!load(written_) || !load(decoded_))
            return;
        written_.sequence() <= decoded_.sequence() ? least = middle + 1 : most = middle;
    }
    written_.go_to(least);
    decoded_.go_to(skipped - least);
}

Lane *TransactionScan::next() {
    if (is_lost_ || (written_.at_end() && decoded_.at_end()))
        return nullptr;
    if (written_.at_end() || decoded_.at_end())
        return written_.at_end() ? &decoded_ : &written_;
    if (!load(written_) || !load(decoded_))
        return nullptr;
    return written_.sequence() <= decoded_.sequence() ? &written_ : &decoded_;
}

void TransactionScan::skip_run(Lane &lane) {
    lane.go_to(written_.at_end() || decoded_.at_end() ? lane.end_of_run() : lane.index() + 1);
}

} // namespace trickle::relay
