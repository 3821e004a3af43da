#include "core/scheduling/agenda.hpp"

#include "support.hpp"

#include <deque>
#include <random>

namespace trickle::core {
namespace {

using Outcome = Agenda::Outcome;
using testing::ElementsAre;
using testing::IsEmpty;

/// On the hour.
constexpr Microseconds start_time = 3'600'000 * second;

Agenda::Table table(const char *schedule) {
    return {.schedule = parse_schedule(schedule), .data_timestamp = start_time};
}

Agenda::Table follower(const char *schedule) {
    Agenda::Table result = table(schedule);
    result.follows_one_table = true;
    return result;
}

/// Plays the scheduler's part on a clock that moves only when told. A table's id is its index.
class AgendaTest : public testing::Test {
  protected:
    /// Every table starts out changed.
    void load(std::vector<Agenda::Table> tables, const std::vector<Edge> &edges = {}) {
        for (Agenda::Id id = 0; Agenda::Table & each : tables)
            each.id = id++;
        agenda = &loaded_.emplace_back(tables, edges, agenda, now, memory_);
    }

    std::vector<std::size_t> start_ready() {
        std::vector<std::size_t> started;
        while (std::optional<std::size_t> ready = agenda->next(now).ready) {
            agenda->start(*ready, now);
            started.push_back(*ready);
        }
        return started;
    }

    /// Runs jobs that take no time, until none is ready.
    std::vector<std::size_t> drain(Outcome outcome = Outcome::Done) {
        std::vector<std::size_t> all;
        for (std::vector<std::size_t> jobs; all.size() < 100 && !(jobs = start_ready()).empty();)
            for (std::size_t job : jobs) {
                agenda->finish(job, outcome, now);
                all.push_back(job);
            }
        return all;
    }

    /// Returns for how long.
    Microseconds sleep() {
        Microseconds span = agenda->next(now).wake_at - now;
        now += span;
        return span;
    }

    Microseconds now = start_time;
    Agenda *agenda = nullptr;

  private:
    Arena memory_;
    std::deque<Agenda> loaded_;
};

TEST_F(AgendaTest, UnchangedTableNeverWakesIt) {
    load({table("0s"), table("downstream")});
    EXPECT_THAT(drain(), ElementsAre(0));
    EXPECT_EQ(agenda->next(now).wake_at, Agenda::never);
    agenda->mark_changed(0);
    EXPECT_THAT(drain(), ElementsAre(0));
}

TEST_F(AgendaTest, RefreshStartsEarlyEnoughToEndWithinTheLag) {
    load({table("10s")});
    EXPECT_THAT(drain(), IsEmpty());
    EXPECT_EQ(sleep(), 10 * second);
    EXPECT_THAT(start_ready(), ElementsAre(0));
    agenda->finish(0, Outcome::Done, now += 2 * second);
    agenda->mark_changed(0);
    EXPECT_EQ(sleep(), 6 * second);
}

TEST_F(AgendaTest, ChangeDuringAJobWaitsForItsEnd) {
    load({table("0s")});
    start_ready();
    agenda->mark_changed(0);
    EXPECT_THAT(start_ready(), IsEmpty());
    agenda->finish(0, Outcome::Done, now);
    EXPECT_THAT(drain(), ElementsAre(0));
}

TEST_F(AgendaTest, LongestOverdueGoesFirst) {
    load({table("2s"), table("3s"), table("1s")});
    now += 5 * second;
    EXPECT_THAT(start_ready(), ElementsAre(2, 0, 1));
}

TEST_F(AgendaTest, UnfilledTableIsDueAtOnce) {
    load({{.schedule = parse_schedule("1h")}, {.schedule = parse_schedule("@yearly")}});
    EXPECT_EQ(drain().size(), 2U);
}

TEST_F(AgendaTest, PolledTableNeedsNoChangeAndDoesNotSpin) {
    load({{.schedule = parse_schedule("0s"), .data_timestamp = start_time, .polled = true}});
    for (int round = 0; round < 2; round++) {
        EXPECT_EQ(sleep(), second);
        EXPECT_THAT(drain(), ElementsAre(0));
    }
}

TEST_F(AgendaTest, CronFiresOnceForTimesThatWereMissedEvenAcrossAReload) {
    load({table("*/5 * * * *")});
    EXPECT_EQ(sleep(), 300 * second);
    now += 1000 * second;
    load({table("*/5 * * * *")});
    EXPECT_THAT(drain(), ElementsAre(0));
    EXPECT_EQ(sleep(), 200 * second);
}

TEST_F(AgendaTest, FailuresBackOffToALimitAndSuccessForgetsThem) {
    load({table("0s")});
    for (Microseconds expected : {100, 200, 400, 800, 1600, 3200, 6400, 10'000, 10'000}) {
        EXPECT_THAT(drain(Outcome::Failed), ElementsAre(0));
        agenda->mark_changed(0);
        EXPECT_EQ(sleep(), expected * millisecond);
    }
    drain();
    agenda->mark_changed(0);
    drain(Outcome::Failed);
    EXPECT_EQ(sleep(), 100 * millisecond);
}

TEST_F(AgendaTest, BusyTableIsRetriedWithinASecond) {
    load({table("0s")});
    for (int round = 0; round < 100; round++) {
        EXPECT_THAT(drain(Outcome::Busy), ElementsAre(0));
        EXPECT_LE(sleep(), second);
    }
}

TEST_F(AgendaTest, ReloadKeepsBackoffsAndRunningJobs) {
    load({table("0s"), table("0s")});
    start_ready();
    agenda->finish(0, Outcome::Failed, now);
    load({table("0s"), table("0s"), table("0s")});
    EXPECT_THAT(drain(), ElementsAre(2));
}

TEST_F(AgendaTest, ChainRunsUpstreamFirstEachInItsOwnJob) {
    load({follower("0s"), follower("1h"), table("downstream")}, {{2, 1}, {1, 0}});
    for (int round = 0; round < 2; round++) {
        now += second;
        for (std::size_t job : {2, 1, 0}) {
            agenda->mark_changed(job);
            EXPECT_THAT(start_ready(), ElementsAre(job));
            agenda->finish(job, Outcome::Done, now);
        }
    }
}

TEST_F(AgendaTest, FollowerDoesNotWaitForAFailingUpstream) {
    load({table("0s"), follower("0s")}, {{0, 1}});
    now += second;
    EXPECT_THAT(start_ready(), ElementsAre(0));
    agenda->finish(0, Outcome::Failed, now);
    EXPECT_THAT(drain(), ElementsAre(1));
}

TEST_F(AgendaTest, DiamondIsOneJob) {
    load({table("downstream"), follower("downstream"), follower("1h"), table("0s"), table("1h")},
         {{0, 1}, {0, 2}, {1, 3}, {2, 3}});
    EXPECT_THAT(start_ready(), ElementsAre(3));
    for (std::size_t index = 0; index < 5; index++)
        EXPECT_EQ(agenda->is_in_job(index, 3), index < 4) << index;
}

TEST_F(AgendaTest, JoinWaitsForAJobBeyondTheFollowerThatItReads) {
    load({table("0s"), follower("downstream"), table("1s")}, {{0, 1}, {1, 2}});
    EXPECT_THAT(start_ready(), ElementsAre(0));
    now += second;
    EXPECT_THAT(start_ready(), IsEmpty());
    agenda->finish(0, Outcome::Done, now);
    EXPECT_THAT(start_ready(), ElementsAre(2));
}

TEST_F(AgendaTest, TablesOnACycleNeverRun) {
    load({table("0s"), table("0s"), table("0s")}, {{0, 1}, {1, 0}});
    EXPECT_THAT(drain(), ElementsAre(2));
}

TEST_F(AgendaTest, UnderConstantChangeNoTableStarvesAndNoneIsInTwoJobs) {
    constexpr std::size_t count = 7;
    for (unsigned seed = 0; seed < 150; seed++) {
        SCOPED_TRACE(seed);
        std::mt19937 dice(seed);
        std::vector<Agenda::Table> tables;
        std::vector<Edge> edges;
        for (std::size_t index = 0; index < count; index++) {
            std::size_t inputs = index == 0 ? 0 : dice() % 3;
            const char *schedule = std::array{"0s", "0s", "20ms", "downstream"}[dice() % 4];
            tables.push_back(inputs == 1 ? follower(schedule) : table(schedule));
            for (; inputs > 0; inputs--)
                edges.push_back({dice() % index, index});
        }
        agenda = nullptr;
        load(tables, edges);

        std::size_t workers = 1 + dice() % 3;
        std::vector<std::size_t> running;
        std::vector<int> refreshed_in(count, 0);
        for (int tick = 0; tick < 300; tick++, now += 10 * millisecond) {
            for (std::size_t index = 0; index < count; index++)
                agenda->mark_changed(index);
            for (std::optional<std::size_t> job; running.size() < workers && (job = agenda->next(now).ready);) {
                std::vector<bool> was_busy(count);
                for (std::size_t index = 0; index < count; index++)
                    for (std::size_t other : running)
                        was_busy[index] = was_busy[index] || agenda->is_in_job(index, other);
                agenda->start(*job, now);
                running.push_back(*job);
                for (std::size_t index = 0; index < count; index++)
                    if (agenda->is_in_job(index, *job)) {
                        ASSERT_FALSE(was_busy[index]);
                        refreshed_in[index] = tick;
                    }
            }
            if (!running.empty()) {
                auto done = running.begin() + dice() % running.size();
                agenda->finish(*done, Outcome::Done, now);
                running.erase(done);
            }
        }
        for (std::size_t index = 0; index < count; index++)
            ASSERT_TRUE(!tables[index].schedule.is_timed() || refreshed_in[index] > 200) << index;
    }
}

} // namespace
} // namespace trickle::core
