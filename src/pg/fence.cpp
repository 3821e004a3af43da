#include "pg/fence.hpp"

namespace trickle::pg {

namespace {

class Arena final : public core::Memory {
  public:
    explicit Arena(MemoryContext context) : context_(context) {}

  private:
    /// Throws, because a jump from here would skip the core's destructors.
    void *do_allocate(size_t size, size_t alignment) override {
        void *memory = size > MaxAllocHugeSize || alignment > MAXIMUM_ALIGNOF
                           ? nullptr
                           : MemoryContextAllocExtended(context_, size, MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM);
        return memory ? memory : throw std::bad_alloc();
    }
    void do_deallocate(void *memory, size_t, size_t) override {
        if (memory)
            pfree(memory);
    }
    bool do_is_equal(const core::Memory &other) const noexcept override { return this == &other; }

    MemoryContext context_;
};

ErrorData *run_in_subtransaction(void (*work)(void *), void *argument, bool keep) {
    MemoryContext context = CurrentMemoryContext;
    ResourceOwner owner = CurrentResourceOwner;
    ErrorData *volatile error = nullptr;

    BeginInternalSubTransaction(nullptr);
    MemoryContextSwitchTo(context);
    PG_TRY();
    {
        work(argument);
        if (keep)
            ReleaseCurrentSubTransaction();
        else
            RollbackAndReleaseCurrentSubTransaction();
    }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        error = CopyErrorData();
        FlushErrorState();
        RollbackAndReleaseCurrentSubTransaction();
    }
    PG_END_TRY();
    MemoryContextSwitchTo(context);
    CurrentResourceOwner = owner;
    return error;
}

} // namespace

bool may_pass(const ErrorData &error) {
    int category = ERRCODE_TO_CATEGORY(error.sqlerrcode);
    return error.sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE || error.sqlerrcode == codec_failed ||
           category == ERRCODE_TRANSACTION_ROLLBACK || category == ERRCODE_INSUFFICIENT_RESOURCES ||
           category == ERRCODE_OPERATOR_INTERVENTION || category == ERRCODE_SYSTEM_ERROR ||
           category == ERRCODE_CONNECTION_EXCEPTION;
}

void CaughtException::copy_current() noexcept {
    code = ERRCODE_INTERNAL_ERROR;
    hint = nullptr;
    position = 0;
    try {
        throw;
    } catch (const core::Error &error) {
        code = sqlstate(error.sqlstate());
        hint = error.hint();
        position = static_cast<int>(error.position());
        strlcpy(message, error.what(), sizeof message);
    } catch (const std::bad_alloc &) {
        code = ERRCODE_OUT_OF_MEMORY;
        strlcpy(message, "out of memory", sizeof message);
    } catch (const std::exception &error) {
        strlcpy(message, error.what(), sizeof message);
    } catch (...) {
        strlcpy(message, "unrecognized C++ exception", sizeof message);
    }
}

void CaughtException::raise() const {
    ereport(ERROR, errcode(code), errmsg_internal("%s", message), hint ? errhint("%s", hint) : 0,
            errposition(position));
    pg_unreachable();
}

core::Memory &arena(MemoryContext context) {
    return *new (MemoryContextAlloc(context, sizeof(Arena))) Arena(context);
}

ErrorData *attempt(void (*work)(void *), void *argument) {
    ErrorData *error = run_in_subtransaction(work, argument, true);
    if (error && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
        ReThrowError(error);
    return error;
}

ErrorData *peek(void (*work)(void *), void *argument) {
    return run_in_subtransaction(work, argument, false);
}

} // namespace trickle::pg
