import random, sys, time, torch, traceback, collections, torch.nn.functional as F
from lean_trainer._step.lazy.graph import Scope
from lean_trainer._step.lazy.tensor import seed, recording, made_real
from lean_trainer.strategies.tiling import _axes
from lean_trainer._core.errors import Unsuitable
torch.set_num_threads(1); torch.set_default_dtype(torch.float64)
def R(*s): return torch.randn(*s) if s else torch.randn(())
def I(n,*s): return torch.randint(n,s)
def gen(r, vs):
    n=r.choice(list(vs)[-2:]) if r.random()<.8 else r.choice(list(vs)); x=vs[n]; s=list(x.shape); k=len(s)
    if not k: return f"{n}*2"
    d=r.randrange(k); e=r.randrange(k); m=r.choice(list(vs)); nd=d-k*r.randrange(2)
    b=[z if r.random()<.6 else 1 for z in s][r.randrange(k):]
    g=[z if r.random()<.8 else r.randint(1,max(1,z)) for z in s]; g[d]=r.randint(1,3)
    p=r.sample(range(k),k); a=r.randrange(max(1,s[d]))
    idx=lambda:r.choice([":",":",":","1:",":-1","::2","0","-1","None",f"I(1,{r.randint(1,4)})","[0,-1]"])
    sh=[];t=x.numel()
    for _ in range(r.randint(0,3)):
        f=r.choice([q for q in range(1,t+1) if t%q==0] or [1]); sh.append(f); t//=f
    sh.append(t); r.shuffle(sh)
    return r.choice([f"{n}.tanh()",f"{n}*P({b})",f"{n}+{m}",f"{n}*{m}",f"{n}.softmax({nd})",f"{n}.cumsum({nd})",f"{n}.sum({nd},keepdim={r.random()<.5})",
     f"{n}.mean(({d},{e}))",f"{n}.mean()",f"{n}.amax({nd})",f"{n}.logsumexp({nd},True)",f"{n}.transpose({d},{e})",f"{n}.permute({p})",f"{n}.reshape({sh})",f"{n}.reshape({sh})",
     f"{n}.flatten({min(d,e)},{max(d,e)})",f"{n}.unsqueeze({nd})",f"{n}.squeeze()",f"{n}[{','.join(idx() for _ in range(r.randint(1,k)))}]",f"{n}[{','.join(idx() for _ in range(r.randint(1,k)))}]",
     f"{n}.gather({nd},I({s[d]},*{g}))",f"{n}.scatter_add({nd},I({s[d]},*{g}),P({g}))" if SC else f"{n}.sin()",f"{n}.index_select({nd},I({s[d]},{r.choice([1,3,s[d]])}))",f"{n}.index_select({nd},I({s[d]}))",
     f"F.linear({n},P([{r.choice([1,4,6,8])},{s[-1]}]))",f"F.linear({n},P([4,{s[-1]}]),P([4]))",f"{n}@P([{s[-1]},4])",f"{n}@{m}.mT",f"{n}@P([{s[-1]}])",f"P([3,{s[0]}])@{n}",f"torch.cat([{n},{m}],{nd})",f"torch.stack([{n},{m}],{nd})",
     f"torch.cat([{n},{n}*2],{nd})",f"{n}.chunk(2,{nd})[-1]",f"{n}.unbind({nd})[{a}]",f"{n}.flip({nd})",f"{n}.roll(1,{nd})",f"{n}.repeat({[r.choice([1,1,2]) for _ in range(k+r.randrange(2))]})",
     f"{n}.unsqueeze({d}).expand({s[:d]+[r.choice([2,4])]+s[d:]})",f"{n}[R(*{s[:d+1]})>0]",f"{n}.masked_fill(R(*{b})>0,1.)",f"F.pad({n},{[r.choice([0,0,1,-1]) for _ in range(2*r.randint(1,k))]})",f"F.layer_norm({n},{s[d:]})",
     f"{n}.tril()",f"{n}.contiguous()",f"{n}.clone()",f"{n}.detach()",f"{n}.mul_(2)",f"{n}.add_({m}.detach())",f"({n}*2).add_({m})",f"setit({n},{d},{a})",f"F.scaled_dot_product_attention({n},{n},{n},is_causal={r.random()<.5})",
     f"F.scaled_dot_product_attention({n},{m},{m})",f"F.conv1d({n},P([4,{s[-2] if k>1 else 1},1]))",f"F.group_norm({n},1)",f"F.cross_entropy({n},I({s[1] if k>1 else 1},*{s[:1]+s[2:]}),reduction='{r.choice(['none','mean'])}',label_smoothing={r.choice([0,.1])})",
     f"F.mse_loss({n},P({s}))",f"{n}.var({nd},correction=0)",f"{n}.narrow({d},{a},1)",f"{n}.repeat_interleave(2,{d})",f"{n}[{','.join(f'I({z},3)' for z in s[:r.randint(1,k)])}]",f"{n}-{n}.mean({nd},True)",f"{n}-{n}.select({d},0).unsqueeze({d})",
     f"{n}.diff(dim={d})",f"nograd(lambda:{n}*3)",f"S({n})",f"F.avg_pool2d({n},1)",f"torch.zeros_like({n})+{n}",f"{n}.view_as({n})",f"torch.einsum('...a,...b->...ab',{n},{n})",f"{n}.movedim({d},{e})",f"F.rms_norm({n},{s[d:]})",f"({n}.sum({d},True)*R(*{s}))"])
def setit(x,d,a): x.select(d,a).mul_(3); return x
def nograd(f):
    with torch.no_grad(): return f()
def env(ps,S):
    def P(s): ps.append(R(*s).requires_grad_()); return ps[-1]
    return dict(torch=torch,F=F,R=R,I=I,P=P,S=S,setit=setit,nograd=nograd)
def run(code,shape,outs,lazy,tb):
    torch.manual_seed(0); ps=[]; sc=Scope("t",tile_bytes=tb)
    S=(lambda x: seed(x,sc,"s",_axes(x)) if type(x) is torch.Tensor and x.numel() else x) if lazy else (lambda x:x)
    E=env(ps,S)
    with recording(sc):
        E["v0"]=S(E["P"](shape)*1).sin()
        for i,c in enumerate(code):
            E[f"v{i+1}"]=eval(c,E)
            for v in [k for k in E if k[0]=="v" and k not in outs and not any(k in cc for cc in code[i+1:])]: del E[v]
        o=[made_real(E[k]) for k in outs]
    L=sum((t*R(*t.shape)).sum() for t in o)
    if L.requires_grad: L.backward()
    return [t.detach() for t in o]+[p.grad if p.grad is not None else torch.zeros_like(p) for p in ps], sc.has_tiled
SC=len(sys.argv)>3; t0=time.time(); i=int(sys.argv[1]); C=collections.Counter(); seen=collections.Counter()
while time.time()-t0<float(sys.argv[2]):
    i+=1; r=random.Random(i); shape=[r.choice([1,2,4,4,4,6,8]) for _ in range(r.randint(2,4))]
    E=env([],lambda x:x); vs={"v0":R(*shape)}; code=[]; N=r.randint(2,8)
    for _ in range(30):
        try: c=gen(r,vs); y=eval(c,E|vs)
        except Exception: continue
        if not 0<y.numel()<5000: continue
        code.append(c); vs[f"v{len(code)}"]=y
        if len(code)>=N: break
    outs=[f"v{len(code)}"]+r.sample(list(vs),r.choice([0,0,1])); tb=r.choice([float("inf"),3000,20000])
    try: a,_=run(code,shape,outs,False,tb)
    except Exception: continue
    try: b,t=run(code,shape,outs,True,tb); C["tiled"]+=t
    except Unsuitable: C["refused"]+=1; continue
    except Exception as e:
        f=[f for f in traceback.extract_tb(e.__traceback__) if "lean_trainer" in f.filename] or traceback.extract_tb(e.__traceback__); key=(f[-1].filename[-14:],f[-1].lineno,type(e).__name__); seen[key]+=1; C["crash"]+=1
        if seen[key]<=3: print("CRASH",i,shape,code,outs,key,str(e)[:130])
        continue
    C["ok"]+=1
    if not all(x.shape==y.shape and torch.allclose(x,y,atol=1e-6,rtol=1e-6,equal_nan=True) for x,y in zip(a,b)):
        C["wrong"]+=1
        if C["wrong"]<14: print("WRONG",i,shape,code,outs,[x.shape==y.shape and torch.allclose(x,y,atol=1e-6) for x,y in zip(a,b)])
print(C,seen)
