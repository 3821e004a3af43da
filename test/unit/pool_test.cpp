#include "core/scheduling/pool.hpp"

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <set>

namespace trickle::core {

namespace {

/// Plays the launcher and the workers, a millisecond at a time. Each task is due once in its period.
class PoolTest : public testing::Test {
  protected:
    struct Load {
        Microseconds duration;
        Microseconds period;
        Microseconds wanted_at = 0;
        Microseconds longest_wait = 0;
        int rounds = 0;
        int stops = 0;
        std::set<Microseconds> processes = {};
    };

    static constexpr int size = 4;
    static constexpr Microseconds start_time = 20 * millisecond;

    Load &add(Pool::Task task, Microseconds duration, Microseconds period = second) {
        task.due_at = now;
        return loads[pool->add(task)] = {duration, period, now};
    }

    void run_for(Microseconds time) {
        for (Microseconds end = now + time; now < end; now += millisecond) {
            pool->plan(now);
            int alive = 0;
            for (int i = 0; i < std::ssize(pool->workers()); i++) {
                step(i);
                alive += pool->workers()[i].state != Pool::Worker::State::Free;
            }
            most_workers = std::max(most_workers, alive);
        }
    }

    void step(int index) {
        using enum Pool::Worker::State;
        using enum Pool::Worker::Order;
        Pool::Worker &worker = pool->workers()[index];
        if (worker.order == Start) {
            worker.order = Stay;
            return index >= slots ? pool->fail_start(index, now) : void();
        }
        if (worker.order == Stop) {
            if (worker.state == Busy)
                loads[worker.task].stops++;
            for (Pool::Task &task : pool->tasks())
                task.due_at = task.worker == index ? now : task.due_at;
            return pool->free_worker(index);
        }
        if (int task = worker.task; worker.state == Busy && now >= worker.since + loads[task].duration) {
            pool->end_round(index, now);
            loads[task].rounds++;
            pool->tasks()[task].due_at = loads[task].wanted_at = now + loads[task].period;
        }
        if (worker.state == Idle && worker.order == Leave)
            return pool->free_worker(index);
        if (worker.state != Idle &&
            (worker.state != Starting || worker.database == locked_database || now < worker.since + start_time))
            return;
        if (int task = pool->begin_round(index, now).task; task != Pool::nobody) {
            loads[task].longest_wait = std::max(loads[task].longest_wait, now - loads[task].wanted_at);
            loads[task].processes.insert(worker.started_at);
        }
    }

    std::unique_ptr<Pool> pool = std::make_unique<Pool>(size);
    std::map<int, Load> loads;
    Microseconds now = second;
    int slots = 100;
    std::uint32_t locked_database = 0;
    int most_workers = 0;
};

TEST_F(PoolTest, HundredDatabasesTakeTurns) {
    for (std::uint32_t database = 1; database <= 100; database++)
        add({.database = database, .role = 10}, 20 * millisecond);
    run_for(10 * second);
    for (const auto &[task, load] : loads) {
        EXPECT_GE(load.rounds, 4);
        EXPECT_LT(load.longest_wait, 2 * second);
    }
    EXPECT_EQ(most_workers, size);
}

TEST_F(PoolTest, TasksKeepTheirWorkersWhileNothingHoldsThemUp) {
    add({.database = 1, .affinity = Affinity::Exclusive}, millisecond, 50 * millisecond);
    for (int i = 0; i < 8; i++)
        add({.database = 1, .affinity = Affinity::Strong}, 5 * millisecond, 100 * millisecond);
    run_for(10 * second);
    for (const auto &[task, load] : loads) {
        EXPECT_EQ(load.processes.size(), 1);
        EXPECT_GT(load.rounds, 50);
    }
}

TEST_F(PoolTest, SlowWorkOfOneRoleDelaysAQuickTaskByUnderASecond) {
    for (int i = 0; i < size; i++)
        add({.database = 1, .role = 10}, 8 * second);
    run_for(200 * millisecond);
    const Load &quick = add({.database = 1, .role = 11}, 5 * millisecond);
    run_for(30 * second);
    EXPECT_LT(quick.longest_wait, second);
    EXPECT_GE(quick.rounds, 25);
    int stops = 0;
    for (const auto &[task, load] : loads) {
        EXPECT_GE(load.rounds, 2);
        stops += load.stops;
    }
    EXPECT_EQ(stops, 1);
}

TEST_F(PoolTest, ARoleGetsAShareOfTheRoomForSlowWork) {
    for (int i = 0; i < size; i++)
        add({.database = 1, .role = 10, .pace = Pace::Slow}, 3600 * second);
    run_for(second);
    const Load &other = add({.database = 2, .role = 11, .pace = Pace::Slow}, 2 * second);
    run_for(5 * second);
    EXPECT_GE(other.rounds, 1);
}

TEST_F(PoolTest, ATaskThatWasSlowOnceIsNotStarved) {
    for (std::uint32_t role = 10; role < 13; role++)
        add({.database = 1, .role = role, .pace = Pace::Slow}, 3600 * second);
    run_for(second);
    const Load &once = add({.database = 1, .role = 20, .pace = Pace::Slow}, 5 * millisecond);
    run_for(10 * second);
    EXPECT_LT(once.longest_wait, second);
    EXPECT_GE(once.rounds, 9);
}

TEST_F(PoolTest, OneSlowTaskIsStoppedHoweverManyWaitAndNeverTheOldest) {
    const Load &oldest = add({.database = 1, .role = 10}, 60 * second);
    run_for(100 * millisecond);
    for (std::uint32_t database = 2; database <= size; database++)
        add({.database = database}, 60 * second);
    run_for(second);
    for (std::uint32_t database = 11; database <= 14; database++)
        add({.database = database, .role = 11}, 5 * millisecond);
    run_for(10 * second);
    int stops = 0;
    for (const auto &[task, load] : loads)
        stops += load.stops;
    EXPECT_EQ(stops, 1);
    EXPECT_EQ(oldest.stops, 0);
}

TEST_F(PoolTest, AWorkerThatCannotGetIntoItsDatabaseMakesWay) {
    for (int i = 1; i < size; i++)
        add({.database = 1, .role = 10, .pace = Pace::Slow}, 3600 * second);
    run_for(second);
    add({.database = locked_database = 2}, millisecond);
    run_for(100 * millisecond);
    const Load &other = add({.database = 3}, millisecond);
    run_for(10 * second);
    EXPECT_GE(other.rounds, 3);
}

TEST_F(PoolTest, ATaskMovesAwayFromOneThatHangs) {
    slots = 2;
    Load &first = add({.database = 1, .affinity = Affinity::Strong}, millisecond, 100 * millisecond);
    add({.database = 1, .affinity = Affinity::Strong}, millisecond, 100 * millisecond);
    add({.database = 1, .affinity = Affinity::Strong}, millisecond, 100 * millisecond);
    run_for(second);
    first.duration = 3600 * second;
    run_for(5 * second);
    for (int task : {1, 2})
        EXPECT_GT(loads[task].rounds, 40);
}

TEST_F(PoolTest, MoreExclusiveTasksThanWorkersAllGetOn) {
    for (std::uint32_t database = 1; database <= 6; database++) {
        add({.database = database, .affinity = Affinity::Exclusive}, millisecond, 50 * millisecond);
        add({.database = database}, 5 * millisecond);
    }
    run_for(20 * second);
    for (const auto &[task, load] : loads)
        EXPECT_GE(load.rounds, 8) << task;
}

TEST_F(PoolTest, IdleWorkersLeave) {
    for (int i = 0; i < size; i++)
        add({.database = 1}, 300 * millisecond, 3600 * second);
    run_for(12 * second);
    EXPECT_EQ(most_workers, size);
    EXPECT_EQ(std::ranges::count(pool->workers(), Pool::Worker::State::Idle, &Pool::Worker::state), 1);
}

TEST_F(PoolTest, KnowsWhenTheServerHasNoRoom) {
    slots = 0;
    const Load &load = add({.database = 1}, millisecond);
    run_for(second);
    EXPECT_TRUE(pool->is_locked_out());
    slots = 1;
    run_for(second);
    EXPECT_FALSE(pool->is_locked_out());
    EXPECT_EQ(load.rounds, 1);
}

} // namespace

} // namespace trickle::core
