// Lets a destination be a C++ class that throws, behind the C ABI of trickle_destination.h.
#pragma once

#include "trickle_destination.h"

#include <chrono>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace trickle::destination {

/// Any exception is TRICKLE_FAILED, but for Fenced and Refusal.
using Failure = std::runtime_error;
struct Fenced {};
struct Refusal : Failure {
    using Failure::Failure;
};

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// For work that grows with a target, such as emptying it.
inline constexpr Milliseconds long_timeout = std::chrono::hours(1);

inline std::string_view view(TrickleText text) {
    return {text.data, text.size};
}

class Host {
  public:
    Host(TrickleHost *host, const TrickleSync &sync) : sync(sync), host_(host) {}

    /// Null if it is not set.
    const char *option(const char *name) const { return host_->option(host_, name); }
    std::span<const TrickleTarget> targets() const { return {sync.targets, sync.target_count}; }
    Milliseconds timeout() const { return Milliseconds(sync.timeout_ms); }

    // These throw if the server wants the call to end.
    void pause(Milliseconds time = {}) const { wait(-1, 0, time); }
    void await(int socket, int events, Clock::time_point deadline) const {
        if (wait(socket, events, std::chrono::ceil<Milliseconds>(deadline - Clock::now())) == 0)
            time_out();
    }
    void found(const TrickleRecord &row) const {
        if (!host_->found(host_, &row))
            throw Failure("interrupted");
    }

    [[noreturn]] static void time_out() { throw Failure("it did not answer in time"); }
    std::vector<std::string> labels(std::uint32_t target, std::size_t column) const {
        std::vector<std::string> all;
        for (const char *const *label = host_->labels(host_, target, column); label && *label; label++)
            all.emplace_back(*label);
        return all;
    }
    const char *previous_name(std::uint32_t target, std::size_t column) const {
        return host_->previous_name(host_, target, column);
    }

    void meanwhile() const { host_->meanwhile(host_); }
    void put_off(Milliseconds time) const { host_->put_off(host_, static_cast<std::int32_t>(time.count())); }
    void lose(std::uint32_t target) const { host_->lose(host_, target); }
    void warn(const std::string &message) const { host_->warn(host_, message.c_str()); }
    void reject(std::size_t record, const std::string &message) const { host_->reject(host_, record, message.c_str()); }
    void reject_reference(std::size_t record, std::uint32_t target, const std::string &message) const {
        host_->reject_reference(host_, record, target, message.c_str());
    }

    /// Returns what `work` does, or the status for what it throws.
    template <class Work>
    std::int32_t guard(Work work) const noexcept {
        try {
            return work();
        } catch (const Fenced &) {
            return TRICKLE_FENCED;
        } catch (const std::exception &error) {
            host_->fail(host_, error.what());
            return dynamic_cast<const Refusal *>(&error) ? TRICKLE_REFUSED : TRICKLE_FAILED;
        }
    }

    const TrickleSync &sync;

  private:
    int wait(int socket, int events, Milliseconds time) const {
        int came = host_->wait(host_, socket, events, static_cast<std::int32_t>(time.count()));
        return came != TRICKLE_GIVE_UP ? came : throw Failure("interrupted");
    }

    TrickleHost *host_;
};

struct Checkpoint {
    std::string text;
    bool is_intact = true;
    /// If it is not, and the others are sound.
    std::vector<std::uint32_t> lost_targets = {};
};

/// TrickleOccupancy explains the fields.
struct Occupancy {
    bool has_rows = false;
    bool is_own = false;
    std::string other_sync = {};
    std::string other_checkpoint = {};
};

/// `Connection` is made from a Host, and has the ABI's functions as methods. Its write() returns false if it has
/// rejected records. If it has no read_checkpoint(), trickle keeps the checkpoint.
template <class Connection>
constexpr TrickleDestination describe(std::uint32_t capabilities, std::uint32_t formats, const TrickleOption *options) {
    struct Open {
        Host host;
        Connection connection{host};
    };
    struct Call {
        static std::int32_t connect(TrickleHost *host, const TrickleSync *sync, void **open) {
            return Host(host, *sync).guard([&] { return *open = new Open{{host, *sync}}, TRICKLE_OK; });
        }
        static Open &at(void *open) { return *static_cast<Open *>(open); }
    };
    TrickleDestination table{TRICKLE_DESTINATION_VERSION, capabilities, formats, options, Call::connect};
    if constexpr (requires(Connection connection) { connection.read_checkpoint(); }) {
        table.read_checkpoint = [](void *open, char *text, bool *is_intact) {
            return Call::at(open).host.guard([&] {
                Checkpoint found = Call::at(open).connection.read_checkpoint();
                text[found.text.copy(text, TRICKLE_CHECKPOINT_SIZE - 1)] = '\0';
                for (std::uint32_t target : found.lost_targets)
                    Call::at(open).host.lose(target);
                return *is_intact = found.is_intact, TRICKLE_OK;
            });
        };
        table.claim = [](void *open, const TrickleClaim *claim) {
            return Call::at(open).host.guard([&] { return Call::at(open).connection.claim(*claim), TRICKLE_OK; });
        };
    }
    table.write = [](void *open, const TrickleBatch *batch) {
        return Call::at(open).host.guard(
            [&] { return Call::at(open).connection.write(*batch) ? TRICKLE_OK : TRICKLE_REJECTED; });
    };
    if constexpr (requires(Connection connection) { connection.scan(0); }) {
        table.scan = [](void *open, std::uint32_t target) {
            return Call::at(open).host.guard([&] { return Call::at(open).connection.scan(target), TRICKLE_OK; });
        };
        table.look_up = [](void *open, std::uint32_t target, const TrickleRecord *keys, std::size_t count) {
            return Call::at(open).host.guard([&] {
                return Call::at(open).connection.look_up(target, {keys, count}), TRICKLE_OK;
            });
        };
        table.list_keys = [](void *open, std::uint32_t target, char *cursor) {
            return Call::at(open).host.guard([&] {
                std::string next = Call::at(open).connection.list_keys(target, cursor);
                return cursor[next.copy(cursor, TRICKLE_CHECKPOINT_SIZE - 1)] = '\0', TRICKLE_OK;
            });
        };
        table.swap = [](void *open, const char *expected) {
            return Call::at(open).host.guard([&] { return Call::at(open).connection.swap_in(expected), TRICKLE_OK; });
        };
    }
    table.inspect = [](void *open, std::uint32_t target, TrickleOccupancy *occupancy) {
        return Call::at(open).host.guard([&] {
            Occupancy found = Call::at(open).connection.inspect(target);
            *occupancy = {found.has_rows, found.is_own};
            found.other_sync.copy(occupancy->other_sync, TRICKLE_CHECKPOINT_SIZE - 1);
            found.other_checkpoint.copy(occupancy->other_checkpoint, TRICKLE_CHECKPOINT_SIZE - 1);
            return TRICKLE_OK;
        });
    };
    table.disconnect = [](void *open) { delete static_cast<Open *>(open); };
    return table;
}

inline std::span<const TrickleRecord> records_of(const TrickleBatch &batch) {
    return {batch.records, batch.record_count};
}

} // namespace trickle::destination
