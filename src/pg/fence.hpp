// Where the server's errors and C++ exceptions meet.
#pragma once

#include "pg/server.hpp"

namespace trickle::pg {

constexpr int sqlstate(const char *code) {
    return MAKE_SQLSTATE(code[0], code[1], code[2], code[3], code[4]);
}

/// The SQLSTATEs of class TK, listed in docs/errors.md.
inline constexpr int history_lost = sqlstate("TK001");
inline constexpr int feed_corrupt = sqlstate("TK002");
inline constexpr int contents_diverged = sqlstate("TK003");
inline constexpr int inputs_disagree = sqlstate("TK004");
inline constexpr int codec_failed = sqlstate("TK005");
inline constexpr int version_mismatch = sqlstate("TK006");
inline constexpr int wrong_orchestration = sqlstate("TK010");
inline constexpr int contract_mismatch = sqlstate("TK011");
inline constexpr int full_refused = sqlstate("TK012");
inline constexpr int member_suspended = sqlstate("TK013");
inline constexpr int no_such_consumer = sqlstate("TK020");
inline constexpr int consumer_exists = sqlstate("TK021");
inline constexpr int not_pristine = sqlstate("TK022");
inline constexpr int wrong_consumer_state = sqlstate("TK023");
inline constexpr int consumer_invalidated = sqlstate("TK024");
inline constexpr int invalid_batch_token = sqlstate("TK025");
inline constexpr int batch_not_applicable = sqlstate("TK026");
inline constexpr int baseline_not_locked = sqlstate("TK027");
inline constexpr int invalid_resnapshot_token = sqlstate("TK028");
inline constexpr int has_consumers = sqlstate("TK029");
inline constexpr int log_full = sqlstate("TK030");
inline constexpr int log_filling = sqlstate("TK031");
inline constexpr int log_incomplete = sqlstate("TK032");
inline constexpr int lease_lost = sqlstate("TK040");
inline constexpr int reseed_required = sqlstate("TK041");
inline constexpr int checkpoint_mismatch = sqlstate("TK042");
inline constexpr int group_paused = sqlstate("TK043");
inline constexpr int schema_changed = sqlstate("TK044");
inline constexpr int decode_failed = sqlstate("TK045");
inline constexpr int invalid_position = sqlstate("TK046");
inline constexpr int destination_failed = sqlstate("TK050");
inline constexpr int mapping_changed = sqlstate("TK051");
inline constexpr int destination_taken = sqlstate("TK052");
inline constexpr int poison_record = sqlstate("TK053");
inline constexpr int destination_refused = sqlstate("TK054");
inline constexpr int target_in_use = sqlstate("TK055");
inline constexpr int invalid_resume_token = sqlstate("TK060");
inline constexpr int live_quota_exceeded = sqlstate("TK061");
inline constexpr int duplicate_live_key = sqlstate("TK062");
inline constexpr int requery_timed_out = sqlstate("TK063");

/// Whether it is a conflict, overload or an outage, which say nothing about the data at hand.
bool may_pass(const ErrorData &error);

/// A copy of an exception that can outlive its handler.
struct CaughtException {
    int code;
    const char *hint;
    /// In bytes. Whoever has the text turns it into characters, in an error context callback.
    int position;
    char message[1200];

    /// Call only inside a handler.
    void copy_current() noexcept;
    [[noreturn]] void raise() const;
};

/// Runs core code, and raises what it throws as a server error. `work` must not call the server.
template <class Work>
auto call_core(Work &&work) {
    CaughtException caught;
    try {
        return work();
    } catch (...) {
        caught.copy_current();
    }
    // Jump only once the handler has ended, or the exception leaks.
    caught.raise();
}

/// Lets the core allocate from a memory context. Both last until that context is reset.
core::Memory &arena(MemoryContext context = CurrentMemoryContext);

/// Builds a core object that lasts as long as `memory`. Its destructor never runs.
template <class T, class... Arguments>
T *make_core(core::Memory &memory, Arguments &&...arguments) {
    return call_core(
        [&] { return new (core::allocate<T>(memory, 1).data()) T(std::forward<Arguments>(arguments)...); });
}

ErrorData *attempt(void (*work)(void *), void *argument);

/// Runs `work` in a subtransaction. If it raises, undoes it and returns the error; cancellation is passed on.
template <class Work>
ErrorData *attempt(Work work) {
    return attempt([](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

/// Like attempt(), but it returns only an error that the data is to blame for. One that may pass is passed on.
template <class Work>
ErrorData *attempt_on_data(Work work) {
    ErrorData *error = attempt(work);
    if (error && may_pass(*error))
        ReThrowError(error);
    return error;
}

/// Runs `work` in a subtransaction that is then rolled back, so that it keeps no lock or setting. Returns its error.
ErrorData *peek(void (*work)(void *), void *argument);

template <class Work>
ErrorData *peek(Work work) {
    return peek([](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

} // namespace trickle::pg
