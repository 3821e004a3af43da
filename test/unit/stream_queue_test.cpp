#include "control/http/stream_queue.hpp"

#include <gtest/gtest.h>

#include <array>
#include <deque>

namespace trickle::http {

namespace {

std::array<std::uint32_t, 4> signal_counts;

struct Stream final : Caller {
    explicit Stream(std::uint64_t id) : Caller(id) {}

    int fault() const override { return 0; }
    void conclude() override {}
    void begin_stream() override {}
    void send_news(std::string_view) override {}
    void send_waiting() override {}
    void end_stream(const Reply &) override {}
    bool is_ready() const override { return has_sent_all; }

    bool has_sent_all = true;
};

class StreamQueueTest : public testing::Test {
  protected:
    using Ids = std::vector<std::uint64_t>;

    StreamQueueTest() { signal_counts = {}; }

    /// Its id is the number of those before it.
    Stream &add(std::vector<control::Watch> watches, Clock::duration due_in = 3s, bool is_held_up = false) {
        Stream &stream = streams_.emplace_back(streams_.size());
        stream.watches = std::move(watches);
        stream.poll_at = now_ + due_in;
        stream.is_held_up = is_held_up;
        queue_.add(stream);
        return stream;
    }

    void raise(std::uint32_t signal) {
        signal_counts.at(signal)++;
        queue_.notice_signals();
    }

    Ids take(const std::set<StreamQueue::Lane> &busy = {}) {
        Ids ids;
        for (const auto &[lane, due] : queue_.take_due(now_, busy))
            for (const Caller *stream : due)
                ids.push_back(stream->id);
        return ids;
    }

    Clock::time_point now_ = Clock::time_point(1h);
    std::deque<Stream> streams_;
    StreamQueue queue_{[](std::uint32_t signal) noexcept { return signal_counts[signal]; }};
};

TEST_F(StreamQueueTest, ASignalMakesThoseDueThatWatchIt) {
    add({{1, 0}});
    add({{2, 0}});
    add({{3, 0}, {1, 0}});
    EXPECT_EQ(take(), Ids());
    EXPECT_EQ(queue_.due_at(), now_ + 3s);
    raise(1);
    raise(3);
    EXPECT_LE(queue_.due_at(), now_);
    EXPECT_EQ(take(), Ids({0, 2}));
    raise(1);
    EXPECT_EQ(take(), Ids());
}

TEST_F(StreamQueueTest, NewsThatCameDuringAPollIsNotMissed) {
    add({{1, 0}});
    raise(1);
    add({{1, 0}});
    add({{1, 1}});
    EXPECT_EQ(take(), Ids({0, 1}));
    raise(1);
    EXPECT_EQ(take(), Ids({2}));
}

TEST_F(StreamQueueTest, AStreamThatHasLeftIsForgotten) {
    Stream &quiet = add({{1, 0}}, 0s), &with_news = add({{1, 7}});
    EXPECT_TRUE(queue_.remove(quiet));
    EXPECT_TRUE(queue_.remove(with_news));
    EXPECT_FALSE(queue_.remove(quiet));
    raise(1);
    EXPECT_EQ(take(), Ids());
}

TEST_F(StreamQueueTest, AStreamStaysDueWhileItsClientOrItsLaneIsBusy) {
    Stream &slow = add({{1, 7}});
    slow.has_sent_all = false;
    add({}, 0s, true);
    add({}, 0s);
    EXPECT_EQ(take({{0, true}}), Ids({2}));
    slow.has_sent_all = true;
    EXPECT_EQ(take(), Ids({0, 1}));
}

TEST_F(StreamQueueTest, NeitherNewsNorRechecksCrowdOutTheOther) {
    for (int i = 0; i < 400; i++)
        i < 200 ? add({}, -1s) : add({{1, 7}});
    Ids taken = take();
    ASSERT_EQ(taken.size(), 100U);
    EXPECT_EQ(taken[9], 9U);
    EXPECT_EQ(taken[10], 200U);
}

TEST_F(StreamQueueTest, ThoseThatWaitForALockDoNotCrowdOutAnOlderOneWithNews) {
    add({{1, 0}}, -2s, true);
    for (int i = 0; i < 200; i++)
        add({}, -1s, true);
    raise(1);
    Ids taken = take();
    ASSERT_EQ(taken.size(), 100U);
    EXPECT_EQ(taken[0], 0U);
}

} // namespace

} // namespace trickle::http
