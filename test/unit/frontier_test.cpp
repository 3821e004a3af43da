#include "core/changes/frontier.hpp"

#include "support.hpp"

#include <algorithm>
#include <random>

namespace trickle::core {
namespace {

/// A random run of transactions, and the frontiers that some of them took along the way, in order.
class History {
  public:
    static constexpr Xid first_xid = (Xid{1} << 32) - 5;

    struct Batch {
        Xid xid;
        std::uint64_t flush;
    };
    struct Moment {
        Frontier frontier;
        /// By definition, for each of `batches` at the time: its transaction had ended, or took the frontier.
        std::vector<bool> visible;
    };

    explicit History(unsigned seed) : dice_(seed) {
        for (int step = 0; step < 60; step++) {
            auto chosen = open_.empty() ? open_.end() : open_.begin() + dice_() % open_.size();
            unsigned action = dice_() % 4;
            if (action == 0)
                open_.push_back({next_xid_++, 0});
            else if (action == 1)
                look(chosen == open_.end() || dice_() % 2 ? Batch{0, 0} : *chosen);
            else if (chosen != open_.end() && action == 2)
                batches.push_back({chosen->xid, ++chosen->flush});
            else if (chosen != open_.end())
                end(chosen);
        }
        for (Moment &moment : moments)
            moment.visible.resize(batches.size());
    }

    Arena memory;
    std::vector<Batch> batches;
    std::vector<Moment> moments;

  private:
    void end(std::vector<Batch>::iterator transaction) {
        xmax_ = std::max(xmax_, transaction->xid + 1);
        open_.erase(transaction);
    }

    void look(Batch own) {
        std::span<Xid> running = allocate<Xid>(memory, open_.size());
        std::ranges::transform(open_, running.begin(), &Batch::xid);
        Moment moment{{xmax_, {running.begin(), std::ranges::lower_bound(running, xmax_)}, own.xid, own.flush}, {}};
        for (Batch batch : batches)
            moment.visible.push_back(batch.xid == own.xid || std::ranges::count(running, batch.xid) == 0);
        moments.push_back(moment);
    }

    std::mt19937 dice_;
    /// Each with its latest flush.
    std::vector<Batch> open_;
    Xid next_xid_ = first_xid;
    Xid xmax_ = first_xid;
};

/// Calls `check(history, a, b)` for every two moments of many histories.
template <class Check>
void each_pair(Check check) {
    for (unsigned seed = 0; seed < 100 && !testing::Test::HasFailure(); seed++) {
        SCOPED_TRACE(seed);
        History history(seed);
        for (const History::Moment &a : history.moments)
            for (const History::Moment &b : history.moments)
                check(history, a, b);
    }
}

TEST(Frontier, CoversWhatWasVisible) {
    each_pair([](History &history, const History::Moment &moment, const History::Moment &) {
        for (std::size_t i = 0; auto [xid, flush] : history.batches)
            ASSERT_EQ(moment.frontier.covers(xid, flush), moment.visible[i++]);
    });
}

TEST(Frontier, CandidatesHoldEachNewBatchOnceAndNoOpenTransaction) {
    each_pair([](History &history, const History::Moment &from, const History::Moment &to) {
        if (!to.frontier.includes(from.frontier))
            return;
        std::vector<Xid> listed;
        for (XidRange range : candidates(from.frontier, to.frontier, history.memory))
            for (Xid xid = range.first; xid <= range.last; xid++) {
                ASSERT_TRUE(listed.empty() || listed.back() < xid);
                ASSERT_TRUE(to.frontier.sees(xid) || xid == to.frontier.own_xid);
                listed.push_back(xid);
            }
        for (std::size_t i = 0; i < history.batches.size(); i++)
            ASSERT_TRUE(from.visible[i] || !to.visible[i] || std::ranges::count(listed, history.batches[i].xid) == 1);
    });
}

TEST(Frontier, InclusionAgreesWithBruteForce) {
    each_pair([](History &history, const History::Moment &a, const History::Moment &b) {
        bool sees_all = true, covers_all = true;
        for (Xid xid = History::first_xid; xid < b.frontier.xmax; xid++)
            sees_all &= a.frontier.sees(xid) || !b.frontier.sees(xid);
        for (std::size_t i = 0; i < history.batches.size(); i++)
            covers_all &= a.visible[i] || !b.visible[i];
        ASSERT_EQ(a.frontier.sees_all_of(b.frontier), sees_all);
        ASSERT_EQ(a.frontier.includes(b.frontier), sees_all && covers_all);
    });
}

TEST(Frontier, MeetCoversExactlyWhatBothCover) {
    each_pair([](History &history, const History::Moment &a, const History::Moment &b) {
        Frontier both = meet(a.frontier, b.frontier, history.memory);
        ASSERT_TRUE(a.frontier.includes(both) && b.frontier.includes(both));
        for (std::size_t i = 0; i < history.batches.size(); i++)
            ASSERT_EQ(both.covers(history.batches[i].xid, history.batches[i].flush), a.visible[i] && b.visible[i]);
    });
}

TEST(Frontier, SurvivesEncodingAtAnyAlignment) {
    Arena memory;
    const Xid running[] = {7, Xid{1} << 40};
    std::string stored = "x" + std::string(encode({Xid{1} << 41, running, 7, 3}, memory));
    Frontier decoded = decode_frontier(std::string_view(stored).substr(1), memory);
    EXPECT_EQ(std::tuple(decoded.xmax, decoded.own_xid, decoded.own_flush), std::tuple(Xid{1} << 41, 7U, 3U));
    EXPECT_TRUE(std::ranges::equal(decoded.running, running));
}

TEST(Frontier, BytesOfAWrongLengthAreCorrupt) {
    Arena memory;
    for (std::size_t size : {0, 16, 25})
        EXPECT_EQ(sqlstate_of([&] { decode_frontier(std::string(size, '\0'), memory); }), "TK002");
}

} // namespace
} // namespace trickle::core
