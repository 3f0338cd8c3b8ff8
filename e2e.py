"""python e2e.py [names]: forced tiling or chunked_loss against the plain loop."""
import sys, copy, time, warnings, traceback; sys.path[:0]=["/work/main/tests"]
import torch, torch.nn.functional as F
from torch import nn
from support import *
from internals import registered
torch.set_num_threads(1)
def check(name, model, batches, loss, strategies=("tiling",), budget=None):
    if sys.argv[1:] and name not in sys.argv[1:]: return
    t=time.time(); ref, ours = copy.deepcopy(model), copy.deepcopy(model)
    L=plain_loop(ref,batches,loss)
    try:
        seed(1); r=with_loss(loss)(ours,budget,optimizer=sgd,fidelity="exact",quiet=True,strategies=list(strategies),exclude=registered.keys()-set(strategies)).fit(batches)
        print(name,"drift %.2g"%drift(ours,ref,model),"dloss %.2g"%max(abs(a-b) for a,b in zip(L,r.losses)),[s.describe() for s in r.plan.strategies],"%.0fs"%(time.time()-t),flush=True)
    except Exception as e: print(name,"ERR",type(e).__name__,str(e)[:300],[(f.filename[-20:],f.lineno) for f in traceback.extract_tb(e.__traceback__)[-3:]],flush=True)
mlp=lambda i,o: nn.Sequential(nn.Linear(i,128),nn.Tanh(),nn.Linear(128,o))
torch.manual_seed(0); B=[(torch.randn(256,8),torch.randn(256,8)) for _ in range(3)]
def gan(m,b):
    fake=m["g"](b[0])
    m["d"].requires_grad_(False); score=m["d"](fake); m["d"].requires_grad_(True)
    return F.softplus(-score).mean()+F.softplus(m["d"](fake.detach())).mean()+F.softplus(-m["d"](b[1])).mean()
check("freeze_then_unfreeze",nn.ModuleDict(dict(g=mlp(8,8),d=mlp(8,1))),B,gan)
def adv(m,b):
    h=m["g"](b[0]); m["d"].requires_grad_(False); lg=m["d"](h); m["d"].requires_grad_(True)
    ent=-(lg.softmax(-1)*lg.log_softmax(-1)).sum(-1).mean()
    return -ent+F.cross_entropy(m["d"](h.detach()),b[1].argmax(-1))
check("freeze_head",nn.ModuleDict(dict(g=mlp(8,8),d=nn.Linear(8,512))),B,adv,["chunked_loss"])
def late(m,b):
    lg=m["d"](m["g"](b[0])); m["d"].requires_grad_(False); l=F.cross_entropy(lg,b[1].argmax(-1)); m["d"].requires_grad_(True); return l
check("freeze_late",nn.ModuleDict(dict(g=mlp(8,8),d=nn.Linear(8,512))),B,late,["chunked_loss"])
check("scatter",mlp(8,8),B,lambda m,b:F.mse_loss(m(b[0]).scatter(1,torch.tensor([[0,1,2]]),5.),b[1]))
check("bag",nn.Sequential(nn.EmbeddingBag(50,8),mlp(8,8)),[(torch.randint(50,(256,5)),b[1]) for b in B],lambda m,b:F.mse_loss(m(b[0]),b[1]))
class W(nn.Module):
    def __init__(s,mid,f=lambda m,x:m(x)): super().__init__(); s.a,s.mid,s.b,s.f=mlp(8,8),mid,mlp(8,8),f
    def forward(s,x): return s.b(s.f(s.mid,s.a(x)))
S=[(torch.randn(16,8,8),torch.randn(16,8,8)) for _ in range(3)]; mse=lambda m,b:F.mse_loss(m(b[0]),b[1])
check("lstm",W(nn.LSTM(8,8,batch_first=True),lambda m,x:m(x)[0]),S,mse)
check("gru",W(nn.GRU(8,8,batch_first=True),lambda m,x:m(x)[0]),S,mse)
check("inorm",W(nn.InstanceNorm1d(8,affine=True,track_running_stats=True)),S,mse)
check("specnorm",W(nn.utils.parametrizations.spectral_norm(nn.Linear(8,8)),lambda m,x:m(m(x).tanh())),S,mse)
check("oldspec",W(nn.utils.spectral_norm(nn.Linear(8,8)),lambda m,x:m(m(x).tanh())),S,mse)
def bn2(m,x):
    m.eval(); a=m(x); m.train(); return a+m(x*2+1)
check("bn_eval_train",W(nn.BatchNorm1d(8,affine=False),lambda m,x:bn2(m,x).detach()+x),S,mse)
def dat(m,b):
    x=b[0].clone(); y=m(x); x.data.mul_(0.5); z=m(x); return F.mse_loss(y+z,b[1])
def dat2(m,b):
    w=torch.ones(256,8); y=m(b[0])+w; w.data.zero_(); return F.mse_loss(y,b[1])
check("data_local",mlp(8,8),B,dat2)
def dat3(m,b):
    import numpy as np
    a=np.ones((256,8),"f"); y=m(b[0])+torch.from_numpy(a); a*=0; return F.mse_loss(y,b[1])
check("numpy_local",mlp(8,8),B,dat3)
def ste(m,b):
    y=m(b[0]); y.data=y.data.round(); return F.mse_loss(y,b[1])
check("ste_data",mlp(8,8),B,ste)
def ste2(m,b):
    y=m(b[0]); z=y+1; y.data=y.data.round(); return F.mse_loss(y+z,b[1])
check("ste_data2",mlp(8,8),B,ste2)
def hk(m,b):
    y=m(b[0]); z=y*2
    if y.requires_grad: y.register_hook(lambda g:-g)
    return F.mse_loss(z,b[1])
check("hook",mlp(8,8),B,hk)
def ac(m,b):
    with torch.autocast("cpu",torch.bfloat16): return F.mse_loss(m(b[0]),b[1])
check("autocast",W(nn.TransformerEncoderLayer(8,2,32,0.,batch_first=True)),S,ac)
def sw(m,b):
    h=m["g"](b[0]); w=m["d"].weight; old=w.data; w.data=old*0.5
    with torch.no_grad(): t=m["d"](h).softmax(-1)
    w.data=old
    return F.cross_entropy(m["d"](h),t)
check("swap",nn.ModuleDict(dict(g=mlp(8,8),d=nn.Linear(8,512))),B,sw,["chunked_loss"])
def bh(m,b):
    h=m["g"](b[0]); lg=m["d"](h); h.relu_(); return F.cross_entropy(lg,b[1].argmax(-1))+h.mean()
def sq(m,b):
    t=b[1].clone(); y=m(b[0])-t; t.t_(); return y.square().mean()
check("t_",mlp(8,8),B,sq)
def lab(m,b):
    y=b[1].argmax(-1); lp=m["d"](m["g"](b[0])).log_softmax(-1); k=torch.ones(256,1); lp=lp+k; k.zero_(); return -lp.gather(1,y[:,None]).mean()
check("inplace_after",nn.ModuleDict(dict(g=mlp(8,8),d=nn.Linear(8,512))),B,lab,["chunked_loss"])
def inf(m,b):
    with torch.inference_mode():
        x=b[0]*1; t=m(x); x.mul_(3)
    return F.mse_loss(m(b[0])+b[1],t.clone())
check("inference_write",mlp(8,8),B,inf)
def kw(m,b): return F.cross_entropy(m["d"](input=m["g"](b[0])),b[1].argmax(-1))
check("kw",nn.ModuleDict(dict(g=mlp(8,8),d=nn.Linear(8,512))),B,kw,["chunked_loss"])
check("ctc",mlp(8,64),S,lambda m,b:F.ctc_loss(m(b[0]).log_softmax(-1),torch.ones(8,3,dtype=torch.long),[16]*8,[3]*8))
check("cdist",mlp(8,8),B,lambda m,b:torch.cdist(m(b[0]),m(b[1])).mean()+torch.linalg.svdvals(m(b[0])).mean()+F.triplet_margin_loss(m(b[0]),m(b[1]),m(-b[0])))
check("metrics",mlp(8,8),B,lambda m,b:{"loss":mse(m,b),"acc":(m(b[0]).argmax(-1)==0).float().mean()})
