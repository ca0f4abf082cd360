// The kernels, compiled once for each instruction set into the namespace CTFAST_VARIANT.
#include "adam_ema.h"
#include "attention_batch.h"
#include "chain_losses.h"
#include "decode_step.h"
#include "objective.h"
#include "roll_out.h"
#include "simulate.h"

#define CTFAST_QUOTE(name) #name
#define CTFAST_NAME(name) CTFAST_QUOTE(name)

namespace ctfast::CTFAST_VARIANT {

extern const Variant variant{.name = CTFAST_NAME(CTFAST_VARIANT),
                             .tape_size = tape_size,
                             .stack_forward = stack_forward,
                             .stack_backward = stack_backward,
                             .objective = objective,
                             .regress = regress,
                             .unroll = unroll,
                             .decode_step = decode_step,
                             .extend = extend,
                             .roll_out = roll_out,
                             .simulate = simulate,
                             .chain_losses = chain_losses,
                             .attention_forward = attention_forward,
                             .attention_backward = attention_backward,
                             .adam_ema = adam_ema};

}  // namespace ctfast::CTFAST_VARIANT
